"""The report's most confused clips, each with its explanation and a link to its video, if it has one."""

import math
import os
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from markupsafe import Markup

from astm_fast.evaluation.evaluator import Evaluator
from astm_fast.evaluation.scores import Scores
from astm_fast.inference import Recognizer
from astm_fast.report.explanations import deciding_joints, explanation_svg
from astm_fast.report.skeletons import clip_svg, with_vertical
from astm_fast.video import is_video

# The page has so many clips in a row, and so many rows. An explanation is some thirty passes through the run.
_ROW, _MOST_ROWS = 3, 3
# What browsers play. A video of another kind gets only its link.
_PLAYABLE = (".mp4", ".m4v", ".mov", ".webm", ".mkv")


class VideoLinks:
    """Addresses of the videos under `data`, from a page in the folder `page`. No video is opened.

    A report is passed around, and a person's picture says far more than their skeleton. So it holds none.
    """

    def __init__(self, data: str | None, page: Path) -> None:
        self._root = data and (Path(data).parent if os.path.isfile(data) else Path(data))
        self._page, self._videos_in = page.resolve(), cache(_videos_in)

    def to(self, clip_id: str) -> str | None:
        """That of the video which the clip is named after, if there is one."""
        if not self._root:
            return None
        path = self._root / clip_id
        if not (video := self._videos_in(path.parent).get(path.name)):
            return None
        try:
            return quote(os.fsencode(Path(os.path.relpath(video.resolve(), self._page)).as_posix()))
        except ValueError:  # on another drive
            return video.resolve().as_uri()


def _videos_in(folder: Path) -> dict[str, Path]:
    """By their names, with and without the suffix."""
    names = sorted(filter(is_video, os.listdir(folder))) if os.path.isdir(folder) else []
    return {key: folder / name for name in names for key in (os.path.splitext(name)[0], name)}


def confused_clips(evaluator: Evaluator, scores: Scores, videos: VideoLinks) -> list[dict[str, Any]]:
    """The worst mistakes, each kind in turn; then the closest calls, to fill a row."""
    probabilities, said, truth = scores.probabilities, scores.logits.argmax(1), scores.labels
    kinds: Counter[tuple[int, int]] = Counter()
    ranked: list[tuple[bool, int, int, int]] = []
    for row in np.argsort(probabilities[np.arange(len(said)), truth], kind="stable"):
        kinds[truth[row], said[row]] += 1
        ranked.append((said[row] == truth[row], kinds[truth[row], said[row]], len(ranked), row))
    shown = _ROW * min(max(math.ceil((said != truth).sum() / _ROW), 1), _MOST_ROWS)
    # A second person doubles both the passes and the cost of each, and every training ends with a report.
    explained = _ROW * max(_MOST_ROWS // evaluator.checkpoint.preprocessing.num_person, 1)
    store, up, classes = evaluator.store, evaluator.checkpoint.preprocessing.up, scores.classes
    models = {part.fold: part.checkpoint for part in evaluator.parts}
    recognizer_of = cache(lambda fold: Recognizer(models[fold], evaluator.device))

    def card(place: int, row: int, right: bool) -> dict[str, Any]:
        clip, why = store[scores.indices[row]], None
        # A run may have a single action, and a model of the user's may not bear a missing joint.
        with suppress(ValueError):
            if place < explained:
                against = None if right else classes[truth[row]]
                recognizer = recognizer_of(evaluator.part_of(scores.indices[row]).fold)
                why = recognizer.explain(clip, against, label=classes[said[row]])
        likeliest = np.argsort(-scores.logits[row], kind="stable")
        link, seconds = videos.to(scores.ids[row]), why and clip.seconds(why.peak)
        return {
            "svg": Markup(explanation_svg(why, up) if why else clip_svg(with_vertical(clip, up))),
            "id": scores.ids[row],
            "right": right,
            "known": scores.known[row],
            "truth": (classes[truth[row]], probabilities[row, truth[row]]),
            "rival": next(((classes[i], probabilities[row, i]) for i in likeliest if i != truth[row]), None),
            "joints": why and deciding_joints(why),
            "video": link and f"{link}#t={seconds or 0:.2f}",
            "plays": link and link.lower().endswith(_PLAYABLE),
        }

    return [card(place, row, right) for place, (right, _, _, row) in enumerate(sorted(ranked)[:shown])]
