"""Whether an explanation names what a run relies on, and how long it takes.

python -m benchmarks.explanations RUN [RUN ...] [--clips N]
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from astm_fast import Recognizer
from astm_fast.inference import Explanation
from astm_fast.training import Evaluator

# The share of the joints that is altered, and that of the frames.
JOINTS, FRAMES = 1 / 5, 1 / 4


def main(
    runs: list[Path],
    clips: Annotated[int, typer.Option(help="Test clips of each run, drawn at random.")] = 200,
) -> None:
    """For each run of cut clips, what `predict` says after a part of each test clip is altered."""
    for run in runs:
        evaluator, recognizer = Evaluator(run, device="cpu"), Recognizer.load(run)
        rng, outcomes, seconds = np.random.default_rng(0), defaultdict(list), []
        for index in rng.permutation(evaluator.indices)[:clips]:
            clip = evaluator.store[index]
            start = time.process_time()
            why = recognizer.explain(clip)
            seconds.append(time.process_time() - start)
            altered = dict(_altered(why, rng))
            predictions = recognizer.predict_batch(
                replace(clip, points=points) for points in altered.values()
            )
            assert predictions[0].label == why.label
            for name, prediction in zip(altered, predictions, strict=True):
                own, rival = prediction.probabilities[
                    list(map(recognizer.classes.index, (why.label, why.against)))
                ]
                outcomes[name].append((prediction.label == clip.label, np.log(own / rival)))
        typer.echo(
            f"{run}: {len(seconds)} clips; `explain` takes {1000 * np.median(seconds):.0f} ms of CPU time"
        )
        for name, rows in outcomes.items():
            top1, lead = np.mean(rows, axis=0)
            typer.echo(f"  {name:<28}top-1 {top1:6.1%}   mean lead {lead:5.2f}")


def _altered(why: Explanation, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    """The explanation itself hides single joints and cuts out frames. Holding them still is another test."""
    points, layout = why.clip.points, why.clip.require_layout()
    trunk = points[:, :, [*layout.neck, *layout.hip]].mean(2, keepdims=True)
    offsets = np.ma.masked_invalid(points - trunk)
    still = trunk + offsets.mean(1, keepdims=True).filled(np.nan)
    yield "unaltered", points

    count = round(JOINTS * layout.num_joints)
    ranked = np.argsort(-why.joints)
    choices = {
        "named": ranked[:count],
        "most moving": np.argsort(-offsets.std(1).sum((0, 2)).filled(0))[:count],
        "other": rng.permutation(ranked[count:])[:count],
    }
    for verb, stand_in in {"hidden": np.nan, "still": still}.items():
        for name, joints in choices.items():
            chosen = np.isin(np.arange(layout.num_joints), joints)[:, None]
            yield f"{name} joints {verb}", np.where(chosen, stand_in, points).astype(np.float32)

    frames, length = why.explained, round(FRAMES * len(why.explained))
    starts = np.arange(len(frames) - max(length, 1) + 1)
    named = starts[np.abs(frames[starts + length // 2] - why.peak).argmin()]
    other = rng.choice(starts[np.abs(starts - named) >= length])
    for name, start in {"named": named, "other": other}.items():
        moment, held = frames[start : start + length], points.copy()
        held[:, moment] = np.ma.masked_invalid(points).mean(1, keepdims=True).filled(np.nan)
        yield f"{name} frames cut out", np.delete(points, moment, axis=1)
        yield f"{name} frames still", held


if __name__ == "__main__":
    typer.run(main)
