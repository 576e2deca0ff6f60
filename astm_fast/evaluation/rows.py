"""A row for each scored clip or recording, as `evaluate --csv` prints them."""

from typing import Any

from astm_fast.data.classes import UNKNOWN
from astm_fast.evaluation.evaluator import Evaluator
from astm_fast.evaluation.pooling import RECORDING_METRICS, metric_of
from astm_fast.evaluation.scores import Scores
from astm_fast.evaluation.segment_metrics import score_timelines
from astm_fast.evaluation.timelines import TimelineScores

Row = dict[str, Any]
_OF_A_CLIP = ("clip", "label", "predicted", "right", "confidence", "label_probability", "known", "duplicate")


def score_rows(
    evaluator: Evaluator, corruption: str | None = None, crops: int = 1, seed: int = 0
) -> list[Row]:
    """The rows of what `evaluator` scores. Under cross-validation, each also names its `fold`."""
    rows: list[Row] = []
    for part, scores in zip(evaluator.parts, evaluator.by_part(corruption, crops, seed), strict=True):
        own = _of_clips(scores, evaluator.store.ids) if isinstance(scores, Scores) else _of_recordings(scores)
        rows += own if part.fold is None else [row | {"fold": part.fold} for row in own]
    return rows


def _of_clips(scores: Scores, ids: list[str]) -> list[Row]:
    """A clip of the class unknown is right if it is not known, whatever class it is nearest to."""
    rows: list[tuple[Any, ...]] = []
    names = scores.classes
    flags = scores.known.tolist(), scores.duplicate.tolist()
    for clip, label, own, *flag in zip(
        scores.ids, scores.labels.tolist(), scores.probabilities.tolist(), *flags, strict=True
    ):
        said = own.index(max(own))
        rows.append((clip, names[label], names[said], said == label, own[said], own[label], *flag))
    for index, rejected in zip(scores.to_reject, scores.rejected.tolist(), strict=True):
        rows.append(
            (ids[index], UNKNOWN, UNKNOWN if rejected else None, rejected, None, None, not rejected, None)
        )
    return [dict(zip(_OF_A_CLIP, row, strict=True)) for row in rows]


def _of_recordings(scores: TimelineScores) -> list[Row]:
    summaries = {recording.name: score_timelines([recording]) for recording in scores.timelines}
    return [
        {"recording": name, "actions": summary["actions"], "found": summary["found"]}
        | {metric: metric_of(summary, metric) for metric in RECORDING_METRICS}
        for name, summary in summaries.items()
    ]
