"""From clips to the tensor that a model takes. Training, prediction and export all come through here."""

from collections.abc import Sequence

import torch
from torch import Tensor

from astm_fast.bindings.streams import Streams
from astm_fast.data.clip import Clip
from astm_fast.data.pipeline.options import Crop
from astm_fast.data.pipeline.preprocessing import Preprocessing, RepairedClip
from astm_fast.data.pipeline.ragged import ragged_windows
from astm_fast.data.pipeline.repair import repair
from astm_fast.data.pipeline.resampling import FRAMES, model_input, model_input_reference
from astm_fast.layouts import Layout


def preprocess(
    clips: Sequence[Clip | RepairedClip],
    layout: Layout,
    preprocessing: Preprocessing,
    streams: Streams,
    crop: Crop = (0, 1),
    device: torch.device | str = "cpu",
) -> Tensor:
    """Repair, centre, scale and resize clips into model input (N, C, T, V, M), as a prediction does.

    Args:
        clips: N clips of any lengths. One that is needed several times, for other streams or crops, can be
            given as `repair_clip` left it.
        layout: the skeleton, in whose order the clips have their joints.
        preprocessing: a run's, or `Preprocessing.for_store`'s. It states T and M.
        streams: what the C channels hold, such as "joint+bone".
        crop: (k, n) for test crop number k of n.
        device: of the result.

    Example:
        >>> from astm_fast.data import read_clip
        >>> from astm_fast.runs import load_spec
        >>> spec = load_spec("run")
        >>> preprocess([read_clip("wave.npy")], spec.layout, spec.preprocessing, "joint+bone").shape
        torch.Size([1, 6, 16, 20, 1])
    """
    points, windows = ragged_windows(clips, layout, preprocessing, crop)
    ragged, table = torch.from_numpy(points), torch.from_numpy(windows)
    longest = int(windows[:, FRAMES].max(initial=1))
    return model_input(ragged, table, None, longest, layout, preprocessing, streams).to(device)


def preprocess_reference(
    points: Tensor, layout: Layout, preprocessing: Preprocessing, streams: Streams, crop: Crop = (0, 1)
) -> Tensor:
    """`preprocess` for clips padded to one length, (N, M, T, V, C), in operators that ONNX has."""
    points, windows = repair_batch(points, layout, preprocessing, crop)
    return model_input_reference(points, windows, None, layout, preprocessing, streams)


def repair_batch(
    points: Tensor,
    layout: Layout,
    preprocessing: Preprocessing,
    crop: Crop = (0, 1),
    fps: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Raw clips padded with NaN, (N, M, T, V, C), as repaired ones (N, num_person, T, V, C) and windows."""
    points, frames, *_ = repair(points, layout, preprocessing)
    slots, longest = preprocessing.num_person, points.shape[2]
    empty = [torch.full_like(points[:, :1], torch.nan) for _ in range(points.shape[1], slots)]
    zero = torch.zeros_like(frames)
    offsets = torch.arange(points.shape[0], device=points.device) * (slots * longest)
    columns = [offsets, zero + longest, zero + slots, frames, *preprocessing.window(frames, crop), zero]
    return torch.cat([points, *empty], 1), torch.stack([*columns, zero + preprocessing.rate(fps)], 1)
