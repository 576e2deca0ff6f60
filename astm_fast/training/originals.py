"""What `init` names: one of our runs, or a checkpoint of a model's original implementation."""

from pathlib import Path
from typing import Any

import torch

from astm_fast.checkpoint import Checkpoint, Member, load_checkpoint
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.layouts import Layout, get_layout
from astm_fast.models.original import State, read_original
from astm_fast.models.registry import get_model_spec
from astm_fast.training.ensembles import member_streams
from astm_fast.training.settings import Settings

# Of each original, by our name: the prefix of a block's spatial module, the first block's number, and within
# that module the weight that reads the block's input and the learned graph.
_ORIGINALS = {
    "ctrgcn": ("l{}.gcn1", 1, "convs.0.conv3.weight", "PA"),
    "agcn": ("l{}.gcn1", 1, "conv_d.0.weight", "PA"),
    "stgcnpp": ("backbone.gcn.{}.gcn", 0, "conv.weight", "A"),
}
# The skeletons of the published checkpoints: NTU RGB+D, NW-UCLA, Kinetics by OpenPose, and poses by HRNet.
_PUBLISHED = {25: "ntu25", 20: "kinect20", 18: "openpose18", 17: "coco17"}


def is_original(init: str) -> bool:
    """Whether it is a file of another kind than safetensors, whose JSON begins at the ninth byte."""
    if not Path(init).is_file() or Path(init).suffix == ".safetensors":
        return False
    with open(init, "rb") as file:
        return file.read(9)[8:] != b"{"


def load_init(init: str, settings: Settings | None = None, layout: Layout | None = None) -> Checkpoint:
    """The checkpoint to start from.

    An original's states neither its input nor its skeleton. So it serves each of the streams in `settings`,
    by default the joints, and has the published skeleton of as many joints, or else the data's `layout`.
    """
    if not is_original(init):
        return load_checkpoint(init)
    state = read_original(init)
    try:
        name, arguments, joints = _describe(state)
    except (KeyError, IndexError, StopIteration, ZeroDivisionError):
        raise ValueError(
            f"{init} is neither a run nor a checkpoint of the original CTR-GCN, 2s-AGCN or ST-GCN++"
        ) from None
    if not (layout and layout.num_joints == joints and not (layout.named and joints in _PUBLISHED)):
        layout = get_layout(_PUBLISHED.get(joints) or [0] * joints)
    arguments["graph"] = layout
    with torch.random.fork_rng(devices=[]):
        model: Any = get_model_spec(name).build(arguments)
    try:
        model.load_original(state, head=False)
    except ValueError as error:
        raise ValueError(f"{init}: {error}") from None
    streams = dict.fromkeys(member_streams(settings).values()) if settings else ["joint"]
    members = [Member(own, own, architecture=name, arguments=arguments, model=model) for own in streams]
    return Checkpoint(layout, Preprocessing(), [], 0, members)


def _describe(state: State) -> tuple[str, dict[str, Any], int]:
    """The model's name, its arguments and its number of joints, as the shapes of its weights give them."""
    name, (spatial, first, reader, graph) = next(
        (name, own) for name, own in _ORIGINALS.items() if f"{own[0].format(own[1])}.{own[2]}" in state
    )
    widths: list[int] = []
    while (norm := state.get(f"{spatial.format(first + len(widths))}.bn.weight")) is not None:
        widths.append(len(norm))
    channels = state[f"{spatial.format(first)}.{reader}"].shape[1]
    learned = state.get(f"{spatial.format(first)}.{graph}")
    points = next(len(norm) for key, norm in state.items() if key.endswith("data_bn.weight")) // channels
    joints = next(count for count in _PUBLISHED if not points % count) if learned is None else len(learned[0])
    arguments = {"num_class": 1, "num_person": points // joints, "in_channels": channels, "widths": widths}
    if name == "agcn":
        arguments["temporal_kernel"] = state["l1.tcn1.conv.weight"].shape[2]
    if name == "ctrgcn":
        arguments["adaptive"] = learned is not None
    return name, arguments, joints
