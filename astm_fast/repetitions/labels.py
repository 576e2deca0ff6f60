"""A trained run's label for each repetition."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace

from astm_fast.data import Clip
from astm_fast.inference import Recognizer
from astm_fast.repetitions.finder import Repetition

RunLike = Recognizer | str | os.PathLike[str]


def open_run(run: RunLike | None) -> Recognizer | None:
    return run if run is None or isinstance(run, Recognizer) else Recognizer.load(run)


def with_labels(
    run: Recognizer, repetitions: Sequence[Repetition], clips: Iterable[Clip]
) -> list[Repetition]:
    """`clips` hold each repetition's frames, as `run.read` gives them."""
    return [
        replace(repetition, label=answer.label if answer.known else "unknown", confidence=answer.confidence)
        for repetition, (_, answer) in zip(repetitions, run.classify(clips), strict=True)
    ]
