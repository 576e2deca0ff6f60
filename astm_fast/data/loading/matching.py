"""Reading a source's annotations, and finding the file that each of their rows speaks of."""

import os
import re
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, product
from pathlib import Path

from astm_fast.data.classes import class_key
from astm_fast.data.detect import Hints
from astm_fast.data.loading.annotating import Row, with_rate
from astm_fast.data.loading.conversion import read_entry
from astm_fast.data.loading.sources import Entry, Source
from astm_fast.data.readers.annotation_formats import ACTIONS, LABELS, read_annotation_file
from astm_fast.data.readers.annotation_formats.common import Context
from astm_fast.data.readers.annotations import Annotation
from astm_fast.data.splits import parse_split

# What DeepLabCut, ActivityNet and Label Studio add to the name of a video, in lower case.
_ADDITIONS = re.compile(r"(dlc|deepcut)_.*shuffle\d.*$|^v_|^[0-9a-f]{8}-")
_EXTENSION = re.compile(r"\.[^\W\d]\w{1,7}$")

_Parts = tuple[str, ...]
# By the end of a path: the whole paths that have it, in order, each with its file's id.
_Tails = dict[_Parts, list[tuple[_Parts, str]]]


@dataclass
class Matched:
    """Rows by the id of their file, why others have no file, and what the user should know."""

    rows: dict[str, list[Row]] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def entries(self, clips: Iterable[Entry]) -> list[Entry]:
        """Those of `clips` that have rows, in the split that the rows give them if their folder does not."""
        return [
            entry._replace(split=entry.split or _split(self.rows[entry.id][0]))
            for entry in clips
            if entry.id in self.rows
        ]


def match_annotations(source: Source, hints: Hints) -> Matched | None:
    """None if the source has no annotations, or only those that its class folders were cut by."""
    if not source.annotations:
        return None
    if source.archives:
        raise ValueError(f"{min(source.annotations)}: annotations need a file for each clip, not an archive")
    finder, matched, labels = _Finder(source, hints), Matched(), set()
    for table, form in source.annotations.items():
        is_tools = form not in (ACTIONS, LABELS)
        context = Context(source.tier, partial(finder.seconds, table))
        annotations = read_annotation_file(table, form, context)
        labels |= {class_key(annotation.label) for annotation in annotations}
        names = {annotation.file for annotation in annotations}
        found = {name: finder.find(name, table, is_tools) for name in names}
        if is_tools and len(names) == 1 and len(found[min(names)]) != 1:
            # The video may have been renamed with its annotations, or lie in a folder of the same name.
            found = {name: finder.find(str(table), table, is_tools) or ids for name, ids in found.items()}
        for annotation in _without_marks(table, annotations, matched.notes):
            row, ids = Row(table, annotation), found[annotation.file]
            if len(ids) == 1:
                own = matched.rows.setdefault(ids[0], [])
                if is_tools and own and (own[0].table, own[0].annotation.file) != (table, annotation.file):
                    raise ValueError(
                        f"{row}: {ids[0]} is annotated here and in {own[0]}; "
                        "keep one, or choose a file or a folder with --annotations"
                    )
                own.append(row)
            elif annotation.file in names or not is_tools:  # a tool's missing video is one fault
                names.discard(annotation.file)
                matched.faults.append(f"{row}: {_not_found(annotation.file, ids, source)}")
    folders = {class_key(entry.label or "") for entry in source.clips if not entry.loose}
    if not matched.rows and not source.vouched and folders <= labels - {""}:
        return None
    for entry in source.bad_videos:
        matched.rows.pop(entry.id, None)
    return matched


def _not_found(name: str, ids: list[str], source: Source) -> str:
    if ids:
        return f"{name!r} could be {ids[0]} or {ids[1]}; give its path"
    return f"there is no recording {name!r} in {source.path}"


def _without_marks(table: Path, annotations: list[Annotation], notes: list[str]) -> Iterator[Annotation]:
    """A mark without a length or a label is no action. It still says that its recording is annotated."""
    marks = []
    for row in annotations:
        if row.start is not None and row.unit != "rows" and (row.start == row.end or not row.label):
            marks.append(row.place)
            row = row._replace(start=None, end=None, label="")
        yield row
    if marks:
        notes.append(f"{table}: {len(marks)} events have no length or no label and are left out: {marks[0]}")


def _split(row: Row) -> str | None:
    """The one that the row states, or that its table is named after."""
    split, rest = parse_split(row.annotation.split or row.table.stem)
    if row.annotation.split and (rest or not split):
        raise ValueError(f"{row}: the split is {row.annotation.split!r}, and not train, val or test")
    return None if rest else split


def _parts(name: str) -> _Parts:
    """A path as any system spells it."""
    parts = re.split(r"[/\\]", unicodedata.normalize("NFKC", name).casefold())
    return tuple(" ".join(part.split()) for part in parts if part not in ("", "."))


class _Finder:
    """Finds a source's files by the names that annotations have for them."""

    def __init__(self, source: Source, hints: Hints) -> None:
        self._source, self._hints = source, hints
        self._entries = {entry.id: entry for entry in source.bad_videos + source.clips}
        self._folders: set[_Parts] = {()}
        self._as_named: _Tails = defaultdict(list)
        self._as_videos: _Tails = defaultdict(list)
        for entry in self._entries.values():
            for name in {entry.id, Path(os.path.relpath(entry.path, source.path)).as_posix()}:
                parts = _parts(name)
                bare = (*parts[:-1], _ADDITIONS.sub("", "".join(parts[-1:])))
                for start in range(len(parts)):
                    self._folders.add(parts[:start])
                    self._as_named[parts[start:]].append((parts, entry.id))
                    self._as_videos[bare[start:]].append((bare, entry.id))
        for paths in chain(self._as_named.values(), self._as_videos.values()):
            paths.sort()

    def find(self, name: str, table: Path, is_tools: bool) -> list[str]:
        """Ids that `name` may mean, sought in the nearest folder around `table` that has recordings.

        A tool knew the video in some other place, so the folders in its name need not be ours.
        """
        folder = _parts(os.path.relpath(table.parent, self._source.path))
        while folder not in self._folders:
            folder = folder[:-1]
        spellings = _parts(name), _parts(_EXTENSION.sub("", name))
        for dropped in range(len(spellings[0]) if is_tools else 1):
            for tails, parts in product((self._as_named, self._as_videos), spellings):
                if found := _find(parts[dropped:], folder, tails):
                    return found
        return []

    def seconds(self, table: Path, name: str, fps: float | None) -> float:
        """How long a recording lasts, at its own rate or else at `fps`."""
        if len(ids := self.find(name, table, True)) != 1:
            raise ValueError(_not_found(name, ids, self._source))
        clip = with_rate(read_entry(self._entries[ids[0]], self._hints), fps)
        if not clip.fps:
            raise ValueError(f"the times are in seconds, and {ids[0]} states no frame rate; give --fps")
        return float(clip.seconds(clip.points.shape[1]))


def _find(parts: _Parts, folder: _Parts, tails: _Tails) -> list[str]:
    """By the path from `folder`, then the end of a path within it, then a path from further up."""

    def within(start: _Parts, end: _Parts) -> list[tuple[_Parts, str]]:
        """Thousands of files may have a name. Each has two paths at most, so three show any doubt."""
        paths = tails.get(end, [])
        first = bisect_left(paths, (start,))
        return [(whole, entry) for whole, entry in paths[first : first + 3] if whole[: len(start)] == start]

    def exactly(path: _Parts) -> list[str]:
        return [entry for whole, entry in within(path, path) if whole == path]

    ending = exactly(folder + parts) or [entry for _, entry in within(folder, parts)]
    longer = (entry for start in range(len(parts)) for entry in exactly(parts[start:]))
    return sorted(set(ending or list(longer)[:1]))
