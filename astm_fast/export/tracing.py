"""A run's graph as a `torch.export` program."""

import torch

from astm_fast.data.limits import check_shape
from astm_fast.export.graph import Pipeline
from astm_fast.export.windows import fixed_frames
from astm_fast.inference.recognizer import Recognizer
from astm_fast.runs.prediction import at_least_one

# Any length will do to trace a graph that takes them all.
_EXAMPLE_FRAMES = 23


@torch.no_grad()
def export_program(
    recognizer: Recognizer, frames: int | None = None, people: int | None = None
) -> torch.export.ExportedProgram:
    """Trace the `Pipeline` for any number of clips of `people` people, by default the model's slots.

    The clips may have any length, unless `frames` fixes it. Windows have the run's, or `frames`.
    """
    frames = fixed_frames(recognizer, frames)
    example = torch.zeros(2, *example_shape(recognizer, frames, people))
    pipeline = Pipeline(Recognizer(recognizer.checkpoint, "cpu"))
    free = {axis: torch.export.Dim(name) for axis, name in free_axes(frames).items()}
    try:
        return torch.export.export(pipeline, (example,), dynamic_shapes=[free], strict=False)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(
            "torch.export cannot trace this model for any batch size. A model of your own must not branch on "
            f"its values, and must write x.shape[0] for len(x). The cause: {cause}"
        ) from error


def input_shape(recognizer: Recognizer, frames: int | None, people: int | None) -> list[int | str]:
    """Of the graph's points, with a name for each axis that is free."""
    frames = fixed_frames(recognizer, frames)
    sizes = (1, *example_shape(recognizer, frames, people))
    return [free_axes(frames).get(axis, size) for axis, size in enumerate(sizes)]


def free_axes(frames: int | None) -> dict[int, str]:
    return {0: "batch", 2: "frames"} if frames is None else {0: "batch"}


def example_shape(
    recognizer: Recognizer, frames: int | None, people: int | None
) -> tuple[int, int, int, int]:
    preprocessing = recognizer.preprocessing
    shape = (
        at_least_one("people", preprocessing.num_person if people is None else people),
        at_least_one("frames", _EXAMPLE_FRAMES if frames is None else frames),
        recognizer.layout.num_joints,
        preprocessing.channels,
    )
    check_shape(shape)
    return shape
