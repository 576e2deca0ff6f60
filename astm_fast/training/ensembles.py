"""The members of a run: which models it trains, and how their scores are weighted."""

import zlib
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from astm_fast.bindings.streams import parse_streams
from astm_fast.checkpoint import Member
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.layouts import Layout
from astm_fast.models.registry import DataShape, get_model_spec
from astm_fast.training.building import SetHead, build_member
from astm_fast.training.recipes import ALL_ROUND
from astm_fast.training.settings import Settings

# Paper 1's 0.6 / 0.6 / 0.4 / 0.4 and paper 2's 1 / 1 / 0.5, on one scale. Any other member weighs 0.6.
_PAPER_WEIGHTS = {"joint_motion": 0.4, "bone_motion": 0.4, "motion9": 0.3}
_FULL_WEIGHT = 0.6
# How firmly fitted weights are held to the papers', against the summed loss of the validation clips.
_PRIOR = 0.5


def member_seed(seed: int, name: str) -> int:
    """Members differ from each other, and each is the same alone as in an ensemble."""
    return int(np.random.SeedSequence([seed, zlib.crc32(name.encode())]).generate_state(1)[0])


def member_streams(settings: Settings) -> dict[str, str]:
    """Each member's streams by its name, in the order of training.

    Repeats are named "joint#2" and so on. A companion has its model's name, and the first member's streams.
    """
    listed = settings.streams or get_model_spec(settings.model).streams or ALL_ROUND
    entries = ["+".join(parse_streams(entry)) for entry in listed.split(",")]
    if len(set(entries)) < len(entries):
        raise ValueError(f"streams {listed!r} lists a member twice; `ensemble` trains several on each entry")
    suffixes = ["", *(f"#{number}" for number in range(2, settings.ensemble + 1))]
    own = {entry + suffix: entry for suffix in suffixes for entry in entries}
    return own | dict.fromkeys(settings.companion_models(), entries[0])


def build_members(
    settings: Settings,
    layout: Layout,
    preprocessing: Preprocessing,
    classes: int,
    set_head: SetHead | None = None,
) -> list[Member]:
    """`ensemble` untrained members for each comma-separated entry of `streams`, and the `companions`."""
    names = member_streams(settings)
    weights = settings.fusion_weights
    if isinstance(weights, str):
        weights = tuple(_PAPER_WEIGHTS.get(streams, _FULL_WEIGHT) for streams in names.values())
    if len(weights) != len(names) or min(weights) < 0 or not any(weights):
        raise ValueError(
            f"fusion_weights must be {len(names)} numbers, none negative and not all 0: {weights}"
        )

    pre = preprocessing
    data = DataShape(layout, classes, pre.num_person, pre.frames, pre.dims, pre.scored)
    members = []
    for (name, streams), weight in zip(names.items(), weights, strict=True):
        # The settings of the run's model say nothing of a companion.
        own = Settings(model=name) if name in settings.companion_models() else settings
        member = build_member(name, streams, own, data, member_seed(settings.seed, name), set_head)
        members.append(replace(member, weight=weight))
    return members


def fit_weights(members: list[Member], logits: list[np.ndarray], labels: np.ndarray) -> list[Member]:
    """Weights, summing to 1, that minimise the fused cross-entropy on validation clips.

    `logits` has an array (N, classes) for each member, and `labels` is (N,).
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
