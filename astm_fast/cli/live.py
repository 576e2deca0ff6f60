"""What `astm-fast predict` and `count` print while they follow a stream: one line of JSON at a time."""

import json
import sys
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import typer

from astm_fast.cli.rows import describe

if TYPE_CHECKING:
    from astm_fast.inference import LivePrediction, Stream
    from astm_fast.inference.json_lines import Answer_co, Follower

Answer = dict[Hashable, "LivePrediction"]


def from_standard_input(stream: "Follower[Answer_co]", fps: float | None) -> Iterator["Answer_co"]:
    from astm_fast.data.readers.errors import naming
    from astm_fast.inference.json_lines import follow

    with naming("standard input"):
        yield from follow(stream, sys.stdin.buffer, fps)


def print_live(stream: "Stream", answers: Iterable[Answer], top: int, only_events: bool) -> None:
    """`answers` pushes a frame into `stream` for each answer that it gives."""
    if only_events:
        return print_events(stream, answers)
    for answer in answers:
        people = [{"id": person} | describe(prediction, top) for person, prediction in answer.items()]
        events = list(map(asdict, stream.events))
        typer.echo(json.dumps({"frame": stream.frames - 1, "people": people, "events": events}))


def print_events(stream: "Follower[object]", answers: Iterable[object]) -> None:
    try:
        for _ in answers:
            _print_lines(stream.events)
    finally:  # however the input ends, so does every action
        _print_lines(stream.close())


def _print_lines(events: Iterable[Any]) -> None:
    for event in events:
        typer.echo(json.dumps(asdict(event)))
