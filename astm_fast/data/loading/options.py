"""How a data set is read and split."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from astm_fast.data.limits import check_file
from astm_fast.data.readers.errors import naming
from astm_fast.layouts import LayoutLike, get_layout

PathLike = str | os.PathLike[str]
# That of a clip or a video. In a name such as `Drink.Fromcup_p03`, the dot starts none.
_EXTENSION = re.compile(r"\.([a-z][a-z\d]{1,7}|[A-Z][A-Z\d]{1,7})")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How a data set is read and split. `load_clips` and `prepare` also take each field as a keyword.

    Args:
        layout: the skeleton, where the data does not say.
        scored: whether the third of three channels is a confidence, where the data does not say.
        joints: the parts of the skeleton to keep, such as "body,hands". By default, all but a face mesh.
        fps: the rate of the frames that the files number. It replaces their time stamps.
        format: the files' format, such as "csv" or "movenet". Without it, their names and content decide.
        reading, default_layout, default_scored: a run's decisions and its model. These serve only where the
            data leaves the choice open.
        annotations: a file of annotations, or a folder of them, in place of those beside the recordings.
        tier: the tier that holds the actions, where a file of annotations has several.
        ignore: a text file with the names of clips to leave out.
        skip_bad: leave out bad clips. Otherwise one `ValueError` lists them all.
        protocol: a standard split, such as "xsub".
        group: a regular expression. Clips whose names match alike stay on one side of the split.
        seed: draws the split, where the data has none.

    Example:
        >>> from astm_fast.data import load_clips
        >>> load_clips("clips", ReadOptions(layout="kinect20", fps=25))[0].fps
        25.0
    """

    layout: LayoutLike | None = None
    scored: bool | None = None
    joints: str | None = None
    fps: float | None = None
    format: str | None = None
    reading: Mapping[str, Any] | None = None
    default_layout: LayoutLike | None = None
    default_scored: bool | None = None
    annotations: PathLike | None = None
    tier: str | None = None
    ignore: PathLike | None = None
    skip_bad: bool = False
    protocol: str | None = None
    group: str | None = None
    seed: int = 0

    def for_conversion(self) -> dict[str, Any]:
        """Those that decide which points a store holds, with files read, as its index keeps them."""
        options: dict[str, Any] = {
            "layout": None if self.layout is None else get_layout(self.layout).to_dict(),
            "scored": self.scored,
            "ignore": [] if self.ignore is None else _read_names(Path(self.ignore)),
            "skip_bad": bool(self.skip_bad),
        }
        if self.fps is not None:
            options["fps"] = float(self.fps)
        if self.format:
            options["format"] = self.format.lower()
        if self.annotations is not None:
            options["annotations"] = os.path.abspath(os.path.expanduser(self.annotations))
        if self.tier is not None:
            options["tier"] = self.tier
        if self.reading or self.joints:
            options["reading"] = dict(self.reading or {}) | ({"part": self.joints} if self.joints else {})
        if self.default_layout is not None:
            options["default_layout"] = get_layout(self.default_layout).to_dict()
            options["default_scored"] = self.default_scored
        return options


def _read_names(path: Path) -> list[str]:
    """Each line as a clip's name, with or without its extension. Lines of prose match no clip."""
    with naming(path):
        check_file(path)
        lines = [line.strip() for line in path.read_text("utf-8-sig", "replace").splitlines()]
    stems = {stem for stem, suffix in map(os.path.splitext, lines) if _EXTENSION.fullmatch(suffix)}
    return sorted({*lines, *stems} - {""})
