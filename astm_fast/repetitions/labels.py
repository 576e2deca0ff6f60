"""A trained run's label for each repetition."""

import os
from collections.abc import Sequence
from dataclasses import replace

from astm_fast.data import Clip
from astm_fast.inference import Recognizer
from astm_fast.repetitions.finder import Repetition

RunLike = Recognizer | str | os.PathLike[str]


def open_run(run: RunLike | None) -> Recognizer | None:
    return run if run is None or isinstance(run, Recognizer) else Recognizer.load(run)


def with_labels(
    run: Recognizer, repetitions: Sequence[Repetition], clip: Clip, first: int = 0
) -> list[Repetition]:
    """`clip` holds their person's frames from `first` on, as `run.read` gives them."""
    if not repetitions:
        return []
    spans = [range(max(one.start - first, 0), max(one.end - first, 1)) for one in repetitions]
    answers = run.task.classify_spans(run.engine.probabilities, clip, spans)
    return [
        replace(repetition, label=answer.label if answer.known else "unknown", confidence=answer.confidence)
        for repetition, answer in zip(repetitions, answers, strict=True)
    ]
