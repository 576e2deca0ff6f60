"""What `astm-fast predict` prints while it follows a stream: one line of JSON at a time."""

import json
import sys
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from astm_fast.cli.rows import describe

if TYPE_CHECKING:
    from astm_fast.inference import Event, LivePrediction, Stream

Answer = dict[Hashable, "LivePrediction"]


def from_standard_input(stream: "Stream", fps: float | None) -> Iterator[Answer]:
    from astm_fast.data.readers.errors import naming
    from astm_fast.inference.json_lines import follow

    with naming("standard input"):
        yield from follow(stream, sys.stdin.buffer, fps)


def print_live(stream: "Stream", answers: Iterable[Answer], top: int, only_events: bool) -> None:
    """`answers` pushes a frame into `stream` for each answer that it gives."""
    if only_events:
        try:
            for _ in answers:
                _print_events(stream.events)
        finally:  # however the input ends, so does every action
            _print_events(stream.close())
        return
    for answer in answers:
        people = [{"id": person} | describe(prediction, top) for person, prediction in answer.items()]
        events = list(map(asdict, stream.events))
        typer.echo(json.dumps({"frame": stream.frames - 1, "people": people, "events": events}))


def _print_events(events: Iterable["Event"]) -> None:
    for event in events:
        typer.echo(json.dumps(asdict(event)))
