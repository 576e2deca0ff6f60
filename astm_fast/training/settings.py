"""Every setting of a run, with its default and its range."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal

import yaml

from astm_fast.data import ReadOptions
from astm_fast.data.pipeline.augmentation import Augmentation
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.models import DEFAULT_MODEL
from astm_fast.training.recipes import OPTIMIZERS
from astm_fast.video import PoseOptions

NO_COMPANIONS = "none"


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """Short forms of common `model_args`. None leaves one at the preset's value.

    Attributes:
        widths: each block's channels, a multiple of 4. A block halves the frames where the width changes.
        drop_out: the probability of dropout, on the pooled clip.
        depth: ASTM-Net: this many blocks, which double the first width after each third.
        reduction: ASTM-Net: how many times narrower the motion embedding is than its block.
        segments: ASTM-Net: the parts of a clip that each get a graph of their own.
        graph_parts: ASTM-Net: which of `A` (the skeleton), `B` (learned) and `C` (from the clip) it adds up.
        graph_fusion: ASTM-Net: `segments`, or `summed` for one graph for the whole clip.
        asgm_blocks: ASTM-Net: how many of the first blocks have ASGM, and not ST-GCN's graph convolution.
        temporal: ASTM-Net: `tmgm`, or `plain` for a 9-tap convolution.
        pooling: ASTM-Net's head: `mean`, the paper's; or `joints`, which learns in fewer steps.
        temporal_kernel: the AGCN family: the taps of the convolution over time.
        fusion: how MB-AGCN joins its branches: `concat`, `adaptive` or `concat_se`.
        channel_attention: whether MB-AGCN's shared shortcuts go through squeeze-and-excitation.
    """

    widths: tuple[int, ...] | None = None
    depth: int | None = None
    reduction: int | None = None
    segments: int | None = None
    graph_parts: str | None = None
    graph_fusion: str | None = None
    asgm_blocks: int | None = None
    temporal: str | None = None
    pooling: str | None = None
    temporal_kernel: int | None = None
    fusion: str | None = None
    channel_attention: bool | None = None
    drop_out: float | None = None


@dataclass(frozen=True, kw_only=True)
class Settings(ModelOptions, Augmentation):
    """What is asked of a run, as one flat list of keys. docs/generate.py tabulates this text.

    A setting that is *chosen* follows from the training data where it is None; a `Plan` decides it.

    Model:
        model: `astmnet`, `ctrgcn`, `stgcnpp`, `stgcn`, `agcn`, `ems-agcn`, `mb-agcn`, `pose-tcn`,
            `pose-rocket`, or one that you registered.
        model_args: the arguments of its constructor: a mapping, or `--set model_args.NAME=VALUE`.
        preset: its size: `shallow`, `small` or `paper`; `astmnet` and `stgcn` also have `light`, and
            `astmnet` has `quick`. *Chosen.*
        streams: its input features. `+` stacks streams as the channels of one model, and a comma starts
            another member of the run, as in `joint+joint_motion,bone`. *Chosen.*
        ensemble: the members that train on each entry of `streams`, from different seeds.
        companions: for cut clips, further models by name, or `none`. Each trains at its constructor's
            defaults, on the first member's streams. *Chosen.*
        fusion_weights: how the members' logits are averaged: `paper`, the papers' weight for each stream;
            `fitted` to the validation clips; or a number for each member.
        init: a run, or a checkpoint of a model's original code, to fine-tune.

    Reading the data:
        layout: the skeleton, by name, file or mapping, where the data does not say.
        joints: the parts of the skeleton to keep, such as `body,hands`. By default, all but a face mesh.
        format: the files' format, such as `csv` or `movenet`, in place of detection.
        scored: whether the third of three channels is a confidence, where the data does not say.
        fps: the files' frames a second, in place of their time stamps.
        annotations: a file or folder of annotations, in place of those beside the recordings.
        tier: the tier that holds the actions, where annotations have several.
        ignore: a text file with the names of clips to leave out.
        skip_bad: leave out clips that cannot be read, and say which. Otherwise they are an error.
        estimator: for videos: `mediapipe`, which is the default, or a pose estimator that you registered.
        pose_model: for videos: MediaPipe's `.task` file. Without it, one is downloaded once.
        max_people: for videos: how many people MediaPipe looks for; 2 by default.

    Splits:
        protocol: a standard split of a public data set, such as `xsub` or `xview`.
        group: a regular expression. Clips whose names match it alike stay on one side of every split.
        validation: the share of each class's training clips to hold out for validation. *Chosen.*
        folds: cross-validate in this many folds, or with `group`, in one for each group.
        pool_splits: let the folds divide all clips, even if the data has a test split of its own.
        split_seed: draws the folds, the validation clips, and the test clips of data without a split.

    Preprocessing:
        frames: the length that a clip or a window is resized to. *Chosen.*
        window: for uncut recordings, the frames that the model sees at once. *Chosen.*
        num_person: the model's slots for people. *Chosen.*
        repair: `full`; or `gaps`, which leaves a clean clip exactly as it is; or `off`, which only drops the
            empty frames at either end.
        dims: the coordinates that the model takes, 2 or 3. *Chosen.*
        picture: the width and height of the picture, for points from 0 to 1. Otherwise its shape is guessed.
        smoothing: take the mean over each three frames.
        crop: the middle share of a clip that a prediction sees.
        multi_crop: the share that each crop covers, where a prediction averages several.

    Optimisation:
        recipe: `default`; `best`, which trains longer and larger; or a paper's: `paper1` is ASTM-Net's, and
            `paper2` that of EMS-AGCN and MB-AGCN.
        epochs: passes over the training clips. *Chosen.*
        batch_size: the clips in a step, over all processes. *Chosen.*
        optimizer: `adamw`, or `sgd` with Nesterov's momentum. Another one than the recipe's brings its own
            rate and decay. `train` also takes one of your own.
        learning_rate: the peak of the schedule.
        momentum: SGD's momentum, or AdamW's first beta.
        weight_decay: acts on every parameter.
        schedule: `cosine`, or `step`, which divides the rate by 10 at each of the `drops`.
        warmup: the share of the run over which the rate rises.
        drops: the shares of the run after which `step` lowers the rate.
        weight_decay_growth: multiplies the decay at each drop.
        loss: `cross_entropy`. `train` also takes a function of your own.
        label_smoothing: the share of each label's probability that is spread over all classes.
        balanced: give every class the same number of places in an epoch.
        background_weight: for uncut recordings, the weight of an unlabelled frame in the loss.
        seed: draws the weights, the order, the augmentation and dropout, but no split.

    Machine:
        device: `auto`, which takes a GPU if there is one, `cpu`, `cuda` or `cuda:N`.
        precision: `fp32`, `bf16` or `fp16`. `auto` is *chosen*, by the device.
        cuda_graph: on a GPU, replay each step as one CUDA graph. A model or loss of your own turns it off.
        sync_norms: share BatchNorm's statistics between processes.
        checkpoint_minutes: how often to save within a long epoch.
        workers: how many members and folds train at once on a CPU. It is *chosen*, by the cores and the free
            memory; 1 trains one after the other.
    """

    model: str = DEFAULT_MODEL
    model_args: dict | None = None
    preset: str | None = None
    streams: str | None = None
    ensemble: int = 1
    companions: str | None = None
    fusion_weights: Literal["paper", "fitted"] | tuple[float, ...] = "paper"
    init: str | None = None

    layout: str | dict | None = None
    joints: str | None = None
    protocol: str | None = None
    group: str | None = None
    annotations: str | None = None
    tier: str | None = None
    ignore: str | None = None
    scored: bool | None = None
    fps: float | None = None
    format: str | None = None
    skip_bad: bool = False
    validation: float | None = None
    folds: int | Literal["group"] | None = None
    pool_splits: bool = False
    split_seed: int = 0

    estimator: str | None = None
    pose_model: str | None = None
    max_people: int | None = None

    frames: int | None = None
    window: int | None = None
    num_person: int | None = None
    repair: str = Preprocessing.repair
    dims: int | None = None
    picture: tuple[int, ...] | None = None
    smoothing: bool = Preprocessing.smoothing
    crop: float = Preprocessing.crop
    multi_crop: float = Preprocessing.multi_crop
    mirror: float | None = None  # type: ignore[assignment]
    noise: float | None = None  # type: ignore[assignment]
    hide_joints: float | None = None  # type: ignore[assignment]

    recipe: str = "default"
    epochs: int | None = None
    batch_size: int | None = None
    optimizer: Literal["sgd", "adamw", "custom"] = "adamw"
    learning_rate: float = OPTIMIZERS["adamw"]["learning_rate"]
    momentum: float = 0.9
    weight_decay: float = OPTIMIZERS["adamw"]["weight_decay"]
    schedule: Literal["cosine", "step"] = "cosine"
    warmup: float = 0.08
    drops: tuple[float, ...] = (0.5, 0.75)
    weight_decay_growth: float = 1.0
    loss: Literal["cross_entropy", "custom"] = "cross_entropy"
    label_smoothing: float = 0.1
    balanced: bool = False
    background_weight: float = 1.0
    seed: int = 0

    device: str = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    cuda_graph: bool = True
    sync_norms: bool = True
    checkpoint_minutes: float = 10.0
    workers: int | None = None

    def __post_init__(self) -> None:
        Augmentation(**self.part(Augmentation))  # checks its own fields
        for keys, rule, holds in _RULES:
            for key in keys.split():
                value = getattr(self, key)
                if value is not None and not all(map(holds, value if isinstance(value, tuple) else [value])):
                    raise ValueError(f"{key} must be {rule}, not {value!r}")
        if self.optimizer == "custom":
            for key, neutral in OPTIMIZERS["custom"].items():
                if getattr(self, key) != neutral:
                    raise ValueError(f"{key} does not apply to an optimizer of your own; set it in there")
        if self.pool_splits and not self.folds:
            raise ValueError("pool_splits says which clips the folds divide, so it needs --folds")
        if self.loss == "custom" and self.label_smoothing:
            raise ValueError("label_smoothing does not apply to a loss of your own; set it in there")
        if twice := sorted(self.part(ModelOptions).keys() & (self.model_args or {}).keys()):
            raise ValueError(f"{twice[0]} is given both as a setting and in model_args")
        if self.weight_decay_growth != 1 and self.schedule != "step":
            raise ValueError(
                "weight_decay_growth acts at the drops of `schedule: step`; set it to 1 for cosine"
            )

    def part(self, kind: type) -> dict[str, Any]:
        """The settings that are fields of the dataclass `kind`, without those left at None."""
        # As a setting, `scored` tells how to read the files, and not what the model takes.
        names = [f.name for f in fields(kind) if (kind, f.name) != (Preprocessing, "scored")]
        return {name: value for name in names if (value := getattr(self, name, None)) is not None}

    def model_arguments(self) -> dict[str, Any]:
        """`model_args` with its short forms."""
        return self.part(ModelOptions) | (self.model_args or {})

    def companion_models(self) -> list[str]:
        """The names in `companions`."""
        names = [name.strip() for name in (self.companions or "").split(",")]
        return [name for name in dict.fromkeys(names) if name not in ("", NO_COMPANIONS)]

    def read_options(self) -> ReadOptions:
        return replace(ReadOptions(**self.part(ReadOptions)), seed=self.split_seed)

    def pose_options(self) -> PoseOptions:
        return PoseOptions(**self.part(PoseOptions))

    def to_yaml(self) -> str:
        values = asdict(self)
        ordered = {key: values[key] for key in Settings.__annotations__} | values
        return yaml.safe_dump(ordered, sort_keys=False, default_flow_style=None, allow_unicode=True)


_RULES = (
    ("max_people ensemble epochs batch_size frames window num_person workers", "above 0", lambda x: x > 0),
    ("learning_rate weight_decay_growth background_weight fps", "above 0", lambda x: x > 0),
    ("weight_decay checkpoint_minutes", "0 or more", lambda x: x >= 0),
    ("folds", "2 or more, or group", lambda x: x == "group" or x >= 2),
    ("seed split_seed", "from 0 to 2**32 - 1", lambda x: 0 <= x < 2**32),
    ("validation momentum label_smoothing drop_out", "at least 0 and below 1", lambda x: 0 <= x < 1),
    ("warmup drops", "given as a share of the whole run, at least 0 and below 1", lambda x: 0 <= x < 1),
)
# These say where and how a run is computed, so they may change when it resumes.
MACHINE_KEYS = ("device", "cuda_graph", "checkpoint_minutes", "workers")
