"""Making a run of a model that was trained elsewhere."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from astm_fast import distributed
from astm_fast.checkpoint import Checkpoint, Member, decode_checkpoint, encode_checkpoint
from astm_fast.data.dataset import ClipDataset
from astm_fast.data.store import ClipStore
from astm_fast.devices import choose_device
from astm_fast.evaluation.scores import class_numbers
from astm_fast.models.registry import DataShape, as_stored, get_model_spec, list_models
from astm_fast.training.assembly import new_checkpoint, start_run
from astm_fast.training.clips import ClipExperiment
from astm_fast.training.config import checked
from astm_fast.training.plan import Plan
from astm_fast.training.results import finish
from astm_fast.training.runs import Run
from astm_fast.training.settings import Settings

_EXAMPLE_CLIPS = 3


def make_run(
    model: nn.Module,
    dataset: ClipDataset,
    out: str | os.PathLike[str] = "run",
    *,
    classes: Sequence[str] | None = None,
    name: str | None = None,
    model_args: Mapping[str, Any] | None = None,
    seed: int = 0,
    overwrite: bool = False,
    device: str | torch.device | None = None,
) -> Run:
    """Calibrate and score a trained model, and save it as a run for `predict`, `evaluate` and `export`.

    Args:
        model: one of ours or a registered one, with its weights. It is copied, and stays as it is.
        dataset: its training clips, as `open_dataset` gave them. They state the skeleton, the preprocessing
            and the streams. The run is tested on the data's test clips that are not among them.
        out: the run's folder.
        classes: the names of the model's logits, if they are not `dataset.classes` in that order.
        name: the model's registered name, where a function builds it, and not its class.
        model_args: the arguments that a model of your own was built with, but for those from the data.
        seed: the one that trained the model, by which `compare` pairs runs.
        overwrite: replace the run in `out`.
        device: by default the GPU, if there is one.

    Returns:
        The `Run`.

    Raises:
        ValueError: the model is not registered, or would answer otherwise after being saved and opened.

    Example:
        >>> from astm_fast.data import open_dataset
        >>> from astm_fast.models import ASTMNet
        >>> data = open_dataset("clips", "train", frames=16)
        >>> model = ASTMNet(len(data.classes), graph=data.layout, num_person=data.num_person, widths=(8,))
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> for x, labels in torch.utils.data.DataLoader(data, batch_size=10, shuffle=True):
        ...     optimizer.zero_grad()
        ...     torch.nn.functional.cross_entropy(model(x), labels).backward()
        ...     optimizer.step()
        >>> make_run(model, data, "own").scores()["test"]["clips"]
        6
    """
    if not isinstance(dataset, ClipDataset):
        raise TypeError(f"expected the data set that open_dataset gives, not a {type(dataset).__name__}")
    if distributed.world_size() > 1:
        raise ValueError("make_run is for one process; call it in the first, after destroy_process_group()")
    store = dataset.store if classes is None else _with_classes(dataset.store, list(classes))
    if len(store.splits["train"]) and not np.isin(store.splits["train"], dataset.indices).any():
        raise ValueError('give the clips that trained the model, as in open_dataset(data, "train")')
    splits = {"train": dataset.indices}
    for split in ("val", "test"):
        splits[split] = np.setdiff1d(store.splits.get(split, dataset.indices), dataset.indices)
    spec, form = get_model_spec(name or _name_of(model)), dataset.preprocessing
    shape = DataShape(store.layout, len(store.classes), form.num_person, form.frames, form.dims, form.scored)
    arguments = as_stored(model_args or {})
    if not spec.built_in:  # ours know their own
        arguments |= spec.data_arguments(shape, dataset.streams)
    member = Member(
        dataset.streams, dataset.streams, architecture=spec.name, arguments=arguments, model=model
    )
    plan = Plan(_settings(dataset, spec.name, model_args, seed))
    experiment = ClipExperiment(plan, store, splits, form, choose_device(device))
    checkpoint = _restored(new_checkpoint(experiment, [member]), dataset)

    folder = Run(out)
    with folder.locked():
        run = folder.for_new_run(overwrite)
        start_run(run, store if dataset.source is None else dataset.source, experiment)
        finish(run, experiment, replace(checkpoint, run_id=run.record()["id"]))
        if run.path != folder.path:
            folder.adopt_replacement()
    return folder


def _with_classes(store: ClipStore, classes: list[str]) -> ClipStore:
    if len(set(classes)) < len(classes):
        raise ValueError("classes has a name twice")
    try:
        numbers = class_numbers(classes, store.classes)
    except ValueError:
        raise ValueError(f"classes must name each of the data's: {', '.join(store.classes)}") from None
    labels = np.array([numbers[name] for name in store.classes])[store.labels]
    return replace(store, classes=classes, labels=labels)


def _name_of(model: nn.Module) -> str:
    if names := [name for name in list_models() if get_model_spec(name).constructor is type(model)]:
        return names[0]
    raise ValueError(
        f"{type(model).__name__} is not a registered model, so a checkpoint could not build it again. Unwrap "
        "it if it is wrapped; or decorate it, or the function that builds it, with astm_fast.register_model"
    )


def _settings(dataset: ClipDataset, name: str, model_args: Mapping[str, Any] | None, seed: int) -> Settings:
    """Its loss is unknown, as a loss of the user's is, so only validation clips set its temperature."""
    form, keys = dataset.preprocessing, {field.name for field in fields(Settings)}
    stated = {key: value for key, value in dataset.options.items() if key in keys - {"seed"}}
    stated |= asdict(dataset.augmentation) if dataset.augmentation else {}
    stated |= {"frames": form.frames, "num_person": form.num_person, "repair": form.repair}
    stated |= {"model": name, "model_args": model_args and dict(model_args), "streams": dataset.streams}
    stated |= {"loss": "custom", "label_smoothing": 0.0, "split_seed": dataset.options.get("seed")}
    return Settings(**checked(stated | {"seed": seed}))


@torch.no_grad()
def _restored(checkpoint: Checkpoint, dataset: ClipDataset) -> Checkpoint:
    """The checkpoint as its file will give it back, if that answers as the user's model does."""
    (member,) = checkpoint.members
    model, classes = member.model, len(checkpoint.classes)
    with torch.random.fork_rng(devices=[]):
        x = torch.stack([dataset[i][0] for i in range(min(len(dataset), _EXAMPLE_CLIPS))])
    modes = {module: module.training for module in model.modules()}
    try:
        logits = model.eval()(x.to(next(model.parameters()), copy=True)).float().cpu()
    except (ValueError, RuntimeError) as error:
        raise ValueError(
            f"the model does not take this data set's clips (N, C, T, V, M) = {tuple(x.shape)}, which follow "
            f"from open_dataset's streams, frames, layout and num_person: {error}"
        ) from None
    finally:
        for module, training in modes.items():
            module.training = training
    if logits.shape != (len(x), classes):
        raise ValueError(
            f"the model gives logits {tuple(logits.shape)}, and the data has {classes} classes; "
            "name the model's own with classes=[...]"
        )
    problem = (
        f"{member.architecture} is another model when it is built again. If a function of yours builds or "
        "changes it, register that and give its name=...; give arguments of your own as model_args={...}"
    )
    try:
        restored = decode_checkpoint(*encode_checkpoint(checkpoint))
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"{problem}: {' '.join(str(error).split())}") from None
    # Loose enough for a GPU's TensorFloat-32.
    if not (restored.members[0].model(x) - logits).abs().max() <= 1e-2 * logits.abs().max():
        raise ValueError(problem if logits.isfinite().all() else "the model's scores are not finite")
    return restored
