"""The two graphs of a run, whole or its network alone, and how `torch.export` traces them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from astm_fast.data.limits import check_shape
from astm_fast.export.graph import Pipeline
from astm_fast.export.marks import has_spare_depth
from astm_fast.export.network import Networks
from astm_fast.export.windows import fixed_frames
from astm_fast.inference.recognizer import Recognizer
from astm_fast.runs.prediction import at_least_one

# Any sizes above 1 will do to trace a graph that takes them all.
_EXAMPLE_BATCH, EXAMPLE_FRAMES = 2, 23


class Graph(NamedTuple):
    """A module to export. Its one `input` has the `shape`, but may have other sizes on the `free` axes."""

    module: nn.Module
    input: str
    shape: tuple[int, ...]
    free: dict[int, Dim]
    outputs: tuple[str, ...]

    @property
    def axis_names(self) -> dict[int, str]:
        return {axis: size.__name__ for axis, size in self.free.items()}

    def signature(self, answers: Mapping[str, np.ndarray]) -> str:
        """Its input and outputs with their shapes, for people to read. `answers` are any that it gave."""
        given = ", ".join(str(self.axis_names.get(axis, size)) for axis, size in enumerate(self.shape))
        clips = self.axis_names.get(0, "1")
        outputs = [
            f"{name} ({', '.join([clips, *map(str, answers[name].shape[1:])])})" for name in self.outputs
        ]
        return f"{self.input} ({given}) -> {', '.join(outputs)}"

    @torch.no_grad()
    def trace(self) -> ExportedProgram:
        example = torch.zeros(self.shape)
        try:
            return torch.export.export(self.module, (example,), dynamic_shapes=[self.free], strict=False)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise ValueError(
                "torch.export cannot trace this model for any batch size. A model of your own must not "
                f"branch on its values, and must write x.shape[0] for len(x). The cause: {cause}"
            ) from error


def whole_graph(
    recognizer: Recognizer, frames: int | None, people: int | None, all_outputs: bool, **source: Any
) -> Graph:
    """From raw points, for any number of clips. `source` is their `fps` and `picture`."""
    preprocessing, frames = recognizer.preprocessing, fixed_frames(recognizer.checkpoint, frames)
    clip = (
        at_least_one("people", preprocessing.num_person if people is None else people),
        at_least_one("frames", EXAMPLE_FRAMES if frames is None else frames),
        recognizer.layout.num_joints,
        preprocessing.dims + 1,
    )
    check_shape(clip)
    free = {0: Dim("batch")}
    if frames is None:
        free[2] = Dim("frames")
    if not preprocessing.scored:
        most = preprocessing.dims + has_spare_depth(recognizer.checkpoint) + 1
        free[4] = Dim("channels", min=preprocessing.dims, max=most)
    pipeline = Pipeline(recognizer, all_outputs, **source)
    return Graph(pipeline, "points", (_EXAMPLE_BATCH, *clip), free, pipeline.outputs)


def network_graph(networks: Networks) -> Graph:
    """From the model input of one clip, with every shape fixed."""
    preprocessing, joints = networks.run.preprocessing, networks.run.layout.num_joints
    shape = (1, sum(networks.channels), preprocessing.frames, joints, preprocessing.num_person)
    return Graph(networks, "input", shape, {}, networks.outputs)


def export_program(
    recognizer: Recognizer, frames: int | None = None, people: int | None = None, **source: Any
) -> ExportedProgram:
    """Trace the `Pipeline` with `torch.export`, for any number of clips.

    Args:
        recognizer: the run, which must have come from a checkpoint.
        frames: fixes their length. By default clips may have any, and windows have the run's.
        people: how many each has, by default the model's slots.
        **source: their `fps` and `picture`, as for `export`.

    Returns:
        A `torch.export.ExportedProgram`, from raw points (N, M, T, V, C) to probabilities (N, classes).

    Example:
        >>> from astm_fast import Recognizer
        >>> program = export_program(Recognizer.load("run"), frames=40)
        >>> program.module()(torch.rand(2, 1, 40, 20, 3)).shape
        torch.Size([2, 3])
    """
    return whole_graph(
        Recognizer(recognizer.checkpoint, "cpu"), frames, people, all_outputs=False, **source
    ).trace()
