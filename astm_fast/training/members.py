"""The members of a run: which models it trains, what they start from, and how their scores are weighted."""

import zlib
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from astm_fast.checkpoint import Checkpoint, Member
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.layouts import Layout
from astm_fast.models import create_model
from astm_fast.ops.high_order_features import parse_streams, stream_channels
from astm_fast.training.recipes import ALL_ROUND, OWN_STREAMS
from astm_fast.training.settings import ModelOptions, Settings

# Paper 1's 0.6 / 0.6 / 0.4 / 0.4 and paper 2's 1 / 1 / 0.5, on one scale. Any other member weighs 0.6.
_PAPER_WEIGHTS = {"joint_motion": 0.4, "bone_motion": 0.4, "motion9": 0.3}
_FULL_WEIGHT = 0.6
# How firmly fitted weights are held to the papers', against the summed loss of the validation clips.
_PRIOR = 0.5


def member_seed(seed: int, name: str) -> int:
    """Members differ from each other, and each is the same alone as in an ensemble."""
    return int(np.random.SeedSequence([seed, zlib.crc32(name.encode())]).generate_state(1)[0])


def member_streams(settings: Settings) -> dict[str, str]:
    """Each member's streams by its name, in the order of training. Repeats are named "joint#2" and so on."""
    listed = settings.streams or OWN_STREAMS.get(settings.model, ALL_ROUND)
    entries = ["+".join(parse_streams(entry)) for entry in listed.split(",")]
    if len(set(entries)) < len(entries):
        raise ValueError(f"streams {listed!r} lists a member twice; `ensemble` trains several on each entry")
    suffixes = ["", *(f"#{number}" for number in range(2, settings.ensemble + 1))]
    return {entry + suffix: entry for suffix in suffixes for entry in entries}


def build_members(
    settings: Settings, layout: Layout, preprocessing: Preprocessing, classes: int
) -> list[Member]:
    """`ensemble` untrained members for each comma-separated entry of `streams`."""
    names = member_streams(settings)
    weights = settings.fusion_weights
    if isinstance(weights, str):
        weights = tuple(_PAPER_WEIGHTS.get(streams, _FULL_WEIGHT) for streams in names.values())
    if len(weights) != len(names) or min(weights) < 0 or not any(weights):
        raise ValueError(
            f"fusion_weights must be {len(names)} numbers, none negative and not all 0: {weights}"
        )

    # EMS-AGCN's streams train separately, so its run is three plain AGCNs.
    architecture = "agcn" if settings.model == "ems-agcn" else settings.model
    options = settings.part(ModelOptions)
    members = []
    for (name, streams), weight in zip(names.items(), weights, strict=True):
        arguments = options | _input_arguments(architecture, streams, preprocessing)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(member_seed(settings.seed, name))
            try:
                model = create_model(
                    architecture, settings.preset, num_class=classes, graph=layout, **arguments
                )
            except TypeError as error:
                if foreign := [key for key in options if repr(key) in str(error)]:
                    raise ValueError(f"the setting {foreign[0]} does not apply to {settings.model}") from None
                raise
        members.append(Member(name, model, streams, weight, architecture))
    return members


def _input_arguments(architecture: str, streams: str, preprocessing: Preprocessing) -> dict[str, Any]:
    arguments: dict[str, Any] = {"num_person": preprocessing.num_person}
    if architecture != "mb-agcn":
        return arguments | {"in_channels": stream_channels(streams, preprocessing.dims, preprocessing.scored)}
    if len(parse_streams(streams)) != 2:
        raise ValueError(f"mb-agcn takes two streams joined by '+', such as joint9+bone6, not {streams!r}")
    raw = {"in_channels": preprocessing.channels, "scored": preprocessing.scored}
    return arguments | raw | {"streams": parse_streams(streams), "precomputed": True}


def inherited_settings(source: Checkpoint) -> dict[str, Any]:
    """What a fine-tuning run takes over from the run that it starts from."""
    first = source.members[0]
    kept = {key: getattr(source.preprocessing, key) for key in ("frames", "smoothing", "crop", "multi_crop")}
    entries = dict.fromkeys(member.streams for member in source.members)
    if (repeats := len(source.members) // len(entries)) > 1:
        kept["ensemble"] = repeats
    streams = ",".join(entries)
    return kept | _options(first) | {"model": first.architecture, "streams": streams}


def _options(member: Member) -> dict[str, Any]:
    return {key: value for key, value in member.model.config.items() if key in ModelOptions.__annotations__}


def start_from(source: Checkpoint, target: Checkpoint, where: str) -> set[str]:
    """Copy `source`'s weights into `target`'s members. Returns the kinds of weight that start afresh.

    Those are the head if the classes differ, and whatever has another shape because the data has other
    joints, people or channels.
    """
    donors = {member.streams: member for member in reversed(source.members)}
    namesakes = {(member.name, member.streams): member for member in source.members}
    fresh = set()
    for member in target.members:
        donor = namesakes.get((member.name, member.streams), donors.get(member.streams))
        if donor is None:
            raise ValueError(f"{where} has no member on {member.streams!r}, only on {', '.join(donors)}")
        ours, theirs = ({"model": m.architecture} | _options(m) for m in (member, donor))
        for key in ours:
            if key != "drop_out" and ours[key] != theirs.get(key):
                raise ValueError(
                    f"{where} has {key} {theirs.get(key)!r}; fine-tuning cannot make it {ours[key]!r}"
                )
        state, given = member.model.state_dict(), donor.model.state_dict()
        for key, tensor in state.items():
            other_classes = key.startswith("head.") and list(source.classes) != list(target.classes)
            if key in given and given[key].shape == tensor.shape and not other_classes:
                state[key] = given[key]
            else:
                fresh.add(_kind_of(key))
        member.model.load_state_dict(state)
    return fresh


def _kind_of(key: str) -> str:
    if key.startswith("head."):
        return "the head"
    if "input_norm" in key:
        return "the input norm"
    return "the learned graphs" if "graph" in key or "mask" in key else "the first block's input weights"


def fit_weights(members: list[Member], logits: list[np.ndarray], labels: np.ndarray) -> list[Member]:
    """Weights, summing to 1, that minimise the fused cross-entropy on validation clips.

    A pull towards the present weights keeps a few dozen clips from silencing a member by chance.
    """
    scores, targets = torch.from_numpy(np.stack(logits, -1)).double(), torch.from_numpy(labels).long()
    start = torch.tensor([member.weight for member in members], dtype=torch.float64)
    start /= start.sum()
    shifts = torch.zeros_like(start, requires_grad=True)
    optimizer = torch.optim.LBFGS([shifts], max_iter=100, line_search_fn="strong_wolfe")

    def objective() -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(scores @ (start * shifts.exp()), targets, reduction="sum")
        loss = loss + _PRIOR * shifts.square().sum()
        loss.backward()
        return loss

    optimizer.step(objective)
    weights = (start * shifts.detach().exp()).numpy()
    return [replace(m, weight=float(w)) for m, w in zip(members, weights / weights.sum(), strict=True)]
