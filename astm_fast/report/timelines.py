"""True and found timelines, laid out for the report. Places are fractions of the page's width."""

import colorsys
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from astm_fast.data import Clip
from astm_fast.data.store import ClipStore
from astm_fast.evaluation.segment_metrics import IOUS, Timelines, match
from astm_fast.inference.segments import Segment

_SHOWN_STRETCHES = 24
# A stretch is about as long as so many typical actions, which leaves room for their names.
_ACTIONS_A_STRETCH = 24
_TICKS = 8
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class _Judged(NamedTuple):
    """`right` says that an action has a partner on the other side."""

    action: Segment
    right: bool


class _Stretch(NamedTuple):
    recording: int
    start: int
    end: int
    true: list[_Judged]
    found: list[_Judged]

    @property
    def mistakes(self) -> int:
        return sum(not bar.right for bar in (*self.true, *self.found))


def class_colours(classes: Sequence[str]) -> dict[str, str]:
    """Light ones, for dark text. Neighbours in the list are far apart in hue, and differ in lightness."""
    colours = {}
    for i, name in enumerate(classes):
        rgb = colorsys.hls_to_rgb((0.58 + i * _GOLDEN_RATIO) % 1, (0.78, 0.66, 0.86)[i % 3], 0.65)
        colours[name] = "#" + "".join(f"{round(255 * part):02x}" for part in rgb)
    return colours


def lay_out_timelines(
    timelines: Sequence[Timelines], store: ClipStore, indices: np.ndarray, typical_frames: int
) -> dict[str, Any]:
    """The recordings at `indices` in stretches of one scale; of too many, those with the most mistakes."""
    longest = max(timeline.end for timeline in timelines)
    width = math.ceil(longest / max(round(longest / (_ACTIONS_A_STRETCH * typical_frames)), 1))
    stretches = [stretch for i, timeline in enumerate(timelines) for stretch in _cut(i, timeline, width)]
    worst = sorted(stretches, key=lambda stretch: -stretch.mistakes)[:_SHOWN_STRETCHES]
    recordings: dict[int, dict[str, Any]] = {}
    for stretch in sorted(worst, key=lambda stretch: (stretch.recording, stretch.start)):
        if stretch.recording not in recordings:
            clip = store[indices[stretch.recording]]
            recordings[stretch.recording] = {"name": clip.name, "timed": bool(clip.fps), "stretches": []}
        recordings[stretch.recording]["stretches"].append(_placed(stretch, clip, width))
    return {"recordings": list(recordings.values()), "shown": len(worst), "stretches": len(stretches)}


def _cut(recording: int, timelines: Timelines, width: int) -> list[_Stretch]:
    partners = match(timelines.true, timelines.found, IOUS[-1])
    taken = set(partners)
    true = [_Judged(action, i in taken) for i, action in enumerate(timelines.true)]
    found = [_Judged(action, i is not None) for action, i in zip(timelines.found, partners, strict=True)]
    starts = range(0, timelines.end, width)
    stretches = [_Stretch(recording, start, min(start + width, timelines.end), [], []) for start in starts]
    for side, actions in (("true", true), ("found", found)):
        for bar in actions:
            for stretch in stretches[bar.action.start // width : (bar.action.end - 1) // width + 1]:
                getattr(stretch, side).append(bar)
    return stretches


def _placed(stretch: _Stretch, clip: Clip, width: int) -> dict[str, Any]:
    def when(frame: int) -> str:
        return f"{clip.seconds(frame):,.1f} s" if clip.fps else f"{clip.frame_number(frame):,}"

    def bars(actions: list[_Judged]) -> list[dict[str, Any]]:
        # The longest are drawn first, so that they hide no other.
        return [
            {
                "label": action.label,
                "confidence": action.confidence,
                "right": right,
                "left": (max(action.start, stretch.start) - stretch.start) / width,
                "width": (min(action.end, stretch.end) - max(action.start, stretch.start)) / width,
                "when": f"{when(action.start)} to {when(action.end)}",
            }
            for action, right in sorted(actions, key=lambda bar: bar.action.start - bar.action.end)
        ]

    return {
        "width": (stretch.end - stretch.start) / width,
        "true": bars(stretch.true),
        "found": bars(stretch.found),
        "ticks": _ticks(stretch, clip, width),
    }


def _ticks(stretch: _Stretch, clip: Clip, width: int) -> list[tuple[float, str]]:
    """Round seconds or, without a frame rate, round numbers of the file's frames."""
    frames = np.arange(stretch.start, stretch.end + 1)
    values = clip.seconds(frames) if clip.fps else clip.frame_number(frames)
    count = max(round(_TICKS * len(frames) / width), 1)
    ticks = MaxNLocator(count, steps=[1, 2, 5], integer=not clip.fps).tick_values(values[0], values[-1])
    places = (np.interp(ticks, values, frames, np.nan, np.nan) - stretch.start) / width
    unit = " s" if clip.fps else ""
    return [(place, f"{tick:,.10g}{unit}") for place, tick in zip(places, ticks, strict=True) if place < 0.95]
