"""The report's sections on cross-validation: the folds' scores, and the labels that look wrong."""

from typing import Any

from markupsafe import Markup

from astm_fast.data.folds import drawn_by
from astm_fast.evaluation.evaluator import FOLDS, Evaluator
from astm_fast.evaluation.scores import Scores
from astm_fast.evaluation.selection import is_own_data
from astm_fast.report.mistakes import VideoLinks
from astm_fast.report.skeletons import clip_svg, with_vertical

# So many suspect clips are drawn, and so many are listed. Both only bound the page's size.
_DRAWN, _LISTED = 6, 500


def describe_folds(evaluator: Evaluator, videos: VideoLinks) -> dict[str, Any] | None:
    """Of the run that `evaluator` scores, if it has folds, and the data is that which they divide."""
    run, on_top = evaluator.run, evaluator.split == FOLDS
    if not (run.folds() and (on_top or is_own_data(evaluator.store, run.splits()))):
        return None
    folds = evaluator if on_top else Evaluator(run, evaluator.store, FOLDS, evaluator.device)
    results = folds.by_part()
    section = {"summary": folds.summary_of(results), "on_top": on_top, "drawn_by": drawn_by(folds.store)}
    if folds.store.annotations:
        return section
    # Where the folds' scores head the page, it draws their worst mistakes anyway.
    return section | _suspects(folds, Scores.joined(results), videos, 0 if on_top else _DRAWN)


def _suspects(folds: Evaluator, scores: Scores, videos: VideoLinks, drawn: int) -> dict[str, Any]:
    rows, probabilities, classes = scores.suspects(), scores.probabilities, scores.classes
    suspects = []
    for place, row in enumerate(rows[:_LISTED]):
        label, said, svg = scores.labels[row], scores.logits[row].argmax(), None
        if place < drawn:
            clip = with_vertical(folds.store[scores.indices[row]], folds.checkpoint.preprocessing.up)
            svg = Markup(clip_svg(clip))
        suspects.append(
            {
                "id": scores.ids[row],
                "label": (classes[label], probabilities[row, label]),
                "said": (classes[said], probabilities[row, said]),
                "svg": svg,
                "video": videos.to(scores.ids[row]),
            }
        )
    return {"suspects": suspects, "unlisted": len(rows) - len(suspects)}
