"""How far a run's answers can be trusted: its calibration, and which clips it calls unknown.

python -m benchmarks.trust runs RUN [RUN ...]
python -m benchmarks.trust untaught DATA OUT [--seed N] [--set KEY=VALUE]
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from scipy.special import softmax
from scipy.stats import mannwhitneyu

from astm_fast import Recognizer, train
from astm_fast.data import Clip, load_clips
from astm_fast.evaluation.metrics import calibration_error
from astm_fast.training import Evaluator
from astm_fast.training.config import parse_assignments

TAUGHT_SHARE = 0.7
# The limit of `known`, and a stricter one.
LIMITS = (0.5, 0.8)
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
    out: Path,
    seed: int = 0,
    assignments: Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE")] = None,
) -> None:
    """Train on a seeded 70% of the classes, and tell their test clips from those of the others."""
    store = load_clips(data)
    classes = np.random.default_rng(seed).permutation(len(store.classes))
    taught = np.isin(store.labels, classes[: round(TAUGHT_SHARE * len(classes))])
    run = train(store.subset(taught), out, resume=True, seed=seed, **parse_assignments(assignments or []))
    test = store.splits["test"]
    predictions = Recognizer.load(run).predict_batch(store[i] for i in test)
    for name in ("familiarity", "confidence"):
        values = np.array([getattr(it, name) for it in predictions])
        typer.echo(f"AUROC of {name}: {_auroc(values[taught[test]], values[~taught[test]]):.3f}")
    familiarity = np.array([it.familiarity for it in predictions])
    for name, side in (("taught", taught[test]), ("untaught", ~taught[test])):
        shares = ", ".join(f"{(familiarity[side] >= limit).mean():.1%} from {limit}" for limit in LIMITS)
        typer.echo(f"familiarity of {side.sum()} {name} clips: {shares}")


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
