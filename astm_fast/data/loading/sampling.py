"""Deciding once how a data set is read, from a sample of its clips."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from astm_fast.data.clip import HOW_TO_CONVERT, Clip
from astm_fast.data.detect import AmbiguousError, Hints, decide, layout_for_names
from astm_fast.data.loading.sources import Source
from astm_fast.data.readers.errors import naming
from astm_fast.data.readers.raw_clip import RawClip
from astm_fast.data.reading import make_clip
from astm_fast.layouts import Layout, can_map, left_out, select_joints

SAMPLE_CLIPS = 32
_SAMPLE_BYTES = 16 << 20


def decide_reading(source: Source, hints: Hints) -> Hints:
    """`hints` with the decisions for the clip files of `source`, from a sample that is spread over them."""
    entries = [entry for entry in source.clips if not entry.loose]
    count = _SAMPLE_BYTES * len(entries) // max(sum(entry.size for entry in entries), 1)
    sample = entries[:: len(entries) // min(max(count, 2), SAMPLE_CLIPS) + 1]
    with naming(source.path):
        return settle((partial(hints.read, Path(entry.path)) for entry in sample), hints)


def read_alone(path: Path, hints: Hints) -> tuple[Clip, Hints]:
    """A clip as it would be read in a data set of its own, and `hints` with the decisions."""
    with naming(path):
        raw = hints.read(path)
        hints = settle([lambda: raw], hints)
        return choose_joints(make_clip(raw, path.stem if path.is_file() else path.name, hints), hints), hints


def settle(readers: Iterable[Callable[[], RawClip]], hints: Hints) -> Hints:
    """`hints` with the decisions for these clips. Bad ones are passed over here, and named later."""
    sample = []
    for read in readers:
        with suppress(ValueError), naming("the sample"):
            sample.append(read())
    try:
        reading = decide(sample, hints) if sample else hints.reading
    except AmbiguousError:
        raise
    except ValueError:  # all of them are bad
        return hints
    hints = replace(hints, reading=replace(reading, part=hints.reading.part))
    clips = []
    for raw in sample:
        with suppress(ValueError):
            clips.append(make_clip(raw, "", hints))
    _refuse_single_frames(clips)
    if reading.layout is None and (found := layout_for_names(clips)):
        reasons = reading.reasons | {"layout": found[1]}
        hints = replace(hints, reading=replace(hints.reading, layout=found[0], reasons=reasons))
    if hints.reading.layout:
        _chosen(hints.reading.layout, hints.reading.part, hints.default_layout)  # a typing error stops here
    return hints


def _refuse_single_frames(clips: Sequence[Clip]) -> None:
    if len(clips) > 2 and all(clip.points.shape[1] == 1 for clip in clips):
        raise ValueError(
            "its files hold one frame each, and a clip needs all its frames. Frames that are files of their "
            f"own need numbered names, a folder for each clip, and arrays of shape (V, C).{HOW_TO_CONVERT}"
        )


def choose_joints(clip: Clip, hints: Hints) -> Clip:
    """The clip on the joints that the data set keeps."""
    if clip.layout is None:
        return clip
    chosen = _chosen(clip.layout, hints.reading.part, hints.default_layout)
    return clip if chosen == clip.layout else clip.to_layout(chosen)  # an equal one may have another name


@lru_cache(maxsize=16)
def _chosen(layout: Layout, part: str | None, model: Layout | None) -> Layout:
    """Data for a trained model may have another layout than its own had, and must keep what it takes."""
    if model is None:
        return select_joints(layout, part)
    with suppress(ValueError):
        if can_map(chosen := select_joints(layout, part), model):
            return chosen
    return layout


def stored_reading(hints: Hints) -> dict[str, Any]:
    """The decisions as a store and its runs keep them."""
    layout = hints.reading.layout
    lost = layout and left_out(layout, _chosen(layout, hints.reading.part, hints.default_layout))
    return hints.reading.to_dict() | {"left_out": lost or ""}
