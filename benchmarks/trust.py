"""How far a run's answers can be trusted: its calibration, its unknown clips, and classes added to it.

python -m benchmarks.trust runs RUN [RUN ...]
python -m benchmarks.trust untaught DATA WORK [NAME ...] [--seeds N] [--validate] [--set KEY=VALUE]
"""

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from scipy.special import softmax
from scipy.stats import mannwhitneyu

from astm_fast import Recognizer, train
from astm_fast.data import Clip, ClipStore, load_clips
from astm_fast.data.pipeline.preprocessing import repair_clip
from astm_fast.evaluation.metrics import calibration_error
from astm_fast.runs.answers import answer
from astm_fast.training import Evaluator
from astm_fast.training.config import parse_assignments
from benchmarks.data_sets import folder_of

TAUGHT_SHARE = 0.7
DATA_SETS = ("msr", "penn_action", "jhmdb", "nw_ucla", "utkinect", "sbu")
# Each untaught class is added so many times, each time from so many of its training clips.
DRAWS, SHOTS = 3, 3
app = typer.Typer(add_completion=False)


@app.command()
def runs(folders: list[Path]) -> None:
    """A row for each finished run, on its test clips."""
    columns = "run clips top-1 temperature ECE uncalibrated floor known upside-down noise random-pose"
    typer.echo(" | ".join(columns.split()))
    for folder in folders:
        evaluator, recognizer = Evaluator(folder, device="cpu"), Recognizer.load(folder)
        scores, temperature = evaluator.scores(), evaluator.checkpoint.temperature
        clips = [evaluator.store[i] for i in evaluator.indices]
        probabilities = [it.probabilities for it in recognizer.predict_batch(clips)]
        np.testing.assert_allclose(probabilities, softmax(scores.logits, axis=1), atol=1e-3)
        errors = [calibration_error(scale * scores.logits, scores.labels) for scale in (1, temperature)]
        known = [_known_share(recognizer, clips, change) for change in _changes(recognizer)]
        cells = [str(folder), str(len(clips)), f"{scores.summary()['top1']:.1%}", f"{temperature:.2f}"]
        cells += [f"{error:.3f}" for error in (*errors, _error_floor(scores.logits))]
        typer.echo(" | ".join(cells + [f"{share:.1%}" for share in known]))


@app.command()
def untaught(
    data: Path,
    work: Path,
    names: Annotated[list[str] | None, typer.Argument()] = None,
    seeds: int = 1,
    validate: Annotated[bool, typer.Option(help="Test on a part of the training split instead.")] = False,
    assignments: Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE")] = None,
) -> None:
    """Train on a seeded 70% of the classes; tell their clips from the others'; then add each of those."""
    columns = "taught known, untaught known, AUROC, new class right, old classes lose, CPU seconds to add"
    typer.echo(" | ".join(["data", "seed", "clips", *columns.split(", ")]))
    rows = []
    for name in names or DATA_SETS:
        for seed in range(seeds):
            store = load_clips(folder_of(name, seed, data, work))
            store = _validation_task(store) if validate else store
            classes = np.random.default_rng(seed).permutation(len(store.classes))
            taught = np.isin(store.labels, classes[: round(TAUGHT_SHARE * len(classes))])
            out = work / f"{name}-{seed}{'-validation' * validate}"
            run = train(
                store.subset(taught),
                out,
                resume=True,
                seed=seed,
                quiet=True,
                **parse_assignments(assignments or []),
            )
            recognizer, test = Recognizer.load(run), store.splits["test"]
            predictions, is_taught = recognizer.predict_batch(store[i] for i in test), taught[test]
            known, familiarity = np.array([(p.known, p.familiarity) for p in predictions]).T
            rows.append(
                [
                    known[is_taught].mean(),
                    known[~is_taught].mean(),
                    _auroc(familiarity[is_taught], familiarity[~is_taught]),
                    *_add_classes(recognizer, store, taught, seed),
                ]
            )
            typer.echo(f"{name} | {seed} | {is_taught.sum()}, {(~is_taught).sum()} | {_cells(rows[-1])}")
    typer.echo(f"mean | | | {_cells(np.mean(rows, axis=0))}")


def _cells(row: Sequence[float]) -> str:
    return "{:.1%} | {:.1%} | {:.3f} | {:.1%} | {:.1%} | {:.3f}".format(*row)


def _validation_task(store: ClipStore) -> ClipStore:
    """A third of the training split tests: of its subjects if names give them, or else of each class."""
    train = store.splits["train"]
    subjects = [found and found[0] for i in train for found in [re.search(r"s\d\d", store.ids[i])]]
    if all(subjects):
        held_out = np.isin(subjects, sorted(set(subjects))[1::3])
    else:
        labels = store.labels[train]
        held_out = np.array(
            [(labels[:i] == own).sum() < (labels == own).sum() / 3 for i, own in enumerate(labels)]
        )
    return replace(store, splits={"train": train[~held_out], "test": train[held_out]})


def _add_classes(recognizer: Recognizer, store: ClipStore, taught: np.ndarray, seed: int) -> np.ndarray:
    """The means of: a new class's share that is right and known, the others' loss in top-1, and the time."""
    rng, (train_split, test) = np.random.default_rng(seed), (store.splits[name] for name in ("train", "test"))
    old = [recognizer.read(store[i]) for i in test[taught[test]]]
    scores = recognizer.engine.score(
        [repair_clip(clip, recognizer.layout, recognizer.preprocessing) for clip in old]
    )
    labels = np.array([recognizer.classes.index(clip.label) for clip in old])
    rows = []
    for label in np.intersect1d(store.labels[test[~taught[test]]], store.labels[train_split]).repeat(DRAWS):
        name, start = store.classes[label], time.process_time()
        shots = rng.permutation(train_split[store.labels[train_split] == label])[:SHOTS]
        more = recognizer.with_class(name, [store[i] for i in shots])
        seconds = time.process_time() - start
        new = more.predict_batch(store[i] for i in test[store.labels[test] == label])
        logits, _ = answer(more.checkpoint, scores.member_logits, scores.embeddings)
        loss = (scores.logits.argmax(1) == labels).mean() - (logits.argmax(1) == labels).mean()
        rows.append([np.mean([p.known and p.label == name for p in new]), loss, seconds])
    return np.mean(rows, axis=0)


def _changes(recognizer: Recognizer) -> list[Callable[[np.ndarray], np.ndarray]]:
    """Of coordinates (M, T, V, D): none, upside down, noise in every frame, and a random pose that drifts."""
    rng, up = np.random.default_rng(0), recognizer.preprocessing.up

    def upside_down(points: np.ndarray) -> np.ndarray:
        heights = points[..., up]
        heights[:] = np.nanmin(heights) + np.nanmax(heights) - heights
        return points

    def noise(points: np.ndarray) -> np.ndarray:
        return rng.normal(np.nanmean(points), np.nanstd(points), points.shape)

    def random_pose(points: np.ndarray) -> np.ndarray:
        return noise(points)[:, :1] + rng.normal(0, np.nanstd(points) / 50, points.shape).cumsum(1)

    return [lambda points: points, upside_down, noise, random_pose]


def _known_share(
    recognizer: Recognizer, clips: Sequence[Clip], change: Callable[[np.ndarray], np.ndarray]
) -> float:
    changed = [replace(clip, points=clip.points.copy()) for clip in clips]
    for clip in changed:
        clip.points[..., : clip.dims] = change(clip.points[..., : clip.dims])
    return float(np.mean([it.known for it in recognizer.predict_batch(changed)]))


def _error_floor(logits: np.ndarray) -> float:
    """The mean error that chance leaves on so few clips, if labels follow the probabilities exactly."""
    rng = np.random.default_rng(0)
    draws = ((logits + rng.gumbel(size=logits.shape)).argmax(1) for _ in range(200))
    return float(np.mean([calibration_error(logits, labels) for labels in draws]))


def _auroc(higher: np.ndarray, lower: np.ndarray) -> float:
    return float(mannwhitneyu(higher, lower).statistic / len(higher) / len(lower))


if __name__ == "__main__":
    app()
