"""Feeding a stream from JSON lines, one frame a line, as a pose estimator prints them."""

import json
import reprlib
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from astm_fast.data.readers.errors import naming
from astm_fast.data.readers.json_files import parse_frame
from astm_fast.inference.stream import LivePrediction, Stream

_ID_KEYS = ("id", "track_id")


def follow(stream: Stream, lines: Iterable[bytes]) -> Iterator[dict[Hashable, LivePrediction]]:
    """What `stream.push` answers to each line that is not blank, before the next line is read."""
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        with naming(f"line {number}"):
            content = _decode(line)
            answer = stream.push(parse_frame(content), _track_ids(content))
        yield answer


def _decode(line: bytes) -> Any:
    try:
        return json.loads(line.decode("utf-8-sig", errors="replace"))
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not JSON: {error.msg} at column {error.pos + 1}; expected a frame a line"
        ) from None


def _track_ids(content: Any) -> list[Hashable] | None:
    """The ids of the people that `parse_frame` finds, if the frame gives any."""
    people = content.get("people", [content]) if isinstance(content, dict) else content
    named = [person for person in people or () if _id(person) is not None]
    if not named:
        return None
    ids = [_id(person) for person in people if parse_frame([person]) is not None]
    if odd := [it for it in ids if not isinstance(it, int | float | str)]:
        raise ValueError(f"each person needs an `id`, a number or a string; found {reprlib.repr(odd[0])}")
    return ids


def _id(person: Any) -> Any:
    # A joint can have an `id` too.
    if not isinstance(person, dict) or "x" in person or "X" in person:
        return None
    return next((person[key] for key in _ID_KEYS if key in person), None)
