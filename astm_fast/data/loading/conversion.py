"""Reading every clip of a source, in parallel and in bounded memory, into the files of a store."""

import os
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

from astm_fast.data.classes import choose_labels, order_classes
from astm_fast.data.clip import HOW_TO_CONVERT, Clip, NobodyError
from astm_fast.data.detect import Hints
from astm_fast.data.loading.sampling import SAMPLE_CLIPS, choose_joints, settle, stored_reading
from astm_fast.data.loading.sources import Entry, Source
from astm_fast.data.loading.workers import map_files
from astm_fast.data.readers.archives import ArchivedClip, read_archive
from astm_fast.data.readers.errors import naming
from astm_fast.data.reading import make_clip, read_path
from astm_fast.data.store import Packed, StoreWriter, conform, describe, pack

# Called with the number of clips read and, if it is known, the total.
ProgressCallback = Callable[[int, int | None], None]
_NO_CLASS = (
    "it has no class. For cut clips, put each in a folder that is named after its class, or list them in a "
    "table with the columns file,label. For uncut recordings, put their annotations beside them (a table "
    "with file,start_seconds,end_seconds,label, or an annotation tool's export), or use --annotations"
)
_SHOWN_FAULTS = 20


@dataclass
class _Result:
    """A clip or what is wrong with it, and what its place in the source says about it."""

    id: str
    place: str
    outcome: Packed | ValueError
    splits: Sequence[str]
    label: str | None = None
    loose: bool = False
    # Public data sets are known to hold clips that show no one.
    may_be_empty: bool = True


def convert(
    source: Source,
    file: BinaryIO,
    hints: Hints,
    ignored: frozenset[str],
    skip_bad: bool,
    workers: int | None,
    progress: ProgressCallback | None,
) -> dict[str, Any]:
    """Write the points of all clips to `file`, and return the store's index."""
    entries = [entry for entry in source.clips if not is_ignored(entry.id, ignored)]
    writer = StoreWriter(file)
    usual = _usual_form(entries, hints)
    folders: list[str | None] = []
    splits: dict[str, list[int]] = {}
    bad: list[str] = []
    empty: list[str] = []
    loose: list[str] = []
    names: set[str] = set()
    if source.archives:
        archived = _list_archives(source, ignored)
        sample = list(islice(archived, SAMPLE_CLIPS))
        with naming(source.path):
            hints = settle((clip.read for _, clip in sample), hints)
        results = _read_archives(chain(sample, archived), hints)
    else:
        results = map_files(partial(_read_entry, hints=hints), entries, workers)
    with closing(results):
        for done, result in enumerate(results, 1):
            if progress:
                progress(done, len(entries) or None)
            if isinstance(result.outcome, ValueError):
                if result.loose:
                    loose.append(os.path.relpath(result.place, source.path))
                else:
                    tolerated = result.may_be_empty and isinstance(result.outcome, NobodyError)
                    (empty if tolerated else bad).append(str(result.outcome))
                continue
            usual = usual or result.outcome.clip
            try:
                with naming(result.place):
                    packed = _checked(result, result.outcome, usual, names)
            except ValueError as error:
                bad.append(str(error))
                continue
            for split in result.splits:
                splits.setdefault(split, []).append(len(writer.ids))
            writer.add(result.id, packed)
            names.add(result.id)
            folders.append(result.label)
    if (bad and not skip_bad) or not writer.ids:
        raise ValueError(_report(source.path, bad + empty, len(writer.ids)))
    labels = choose_labels(folders, writer.labels, splits.values())
    index = writer.index(labels, order_classes(labels), splits)
    index["origin"] = {"skipped": bad + empty, "loose": loose, "strays": source.strays + loose}
    index["origin"]["reading"] = stored_reading(hints)
    return index


def is_ignored(clip_id: str, ignored: frozenset[str]) -> bool:
    return clip_id in ignored or clip_id.rpartition("/")[2] in ignored


def _usual_form(entries: list[Entry], hints: Hints) -> Clip | None:
    """A clip of the commonest form in a sample, so that the odd clips are blamed, even if one comes first."""
    sample = [_read_entry(entry, hints).outcome for entry in entries[:: max(len(entries) // 5, 1)][:9]]
    clips = [outcome.clip for outcome in sample if not isinstance(outcome, ValueError)]
    forms = Counter(map(describe, clips))
    return max(clips, key=lambda clip: forms[describe(clip)], default=None)


def _checked(result: _Result, packed: Packed, usual: Clip, names: set[str]) -> Packed:
    if result.loose or not (result.label or packed.clip.label):
        raise ValueError(_NO_CLASS)
    if result.id in names:
        raise ValueError("another clip has the same name")
    return conform(packed, usual)


def _report(path: Path, problems: list[str], good: int) -> str:
    if len(problems) < 2:
        return problems[0] if problems else f"{path}: it holds no clips"
    how = HOW_TO_CONVERT if any(HOW_TO_CONVERT in problem for problem in problems) else ""
    problems = [problem.replace(f".{HOW_TO_CONVERT}", "") for problem in problems]
    causes = {problem.rpartition(": ")[2] for problem in problems}
    if not good and len(causes) == 1:
        return f"{problems[0]} (and so for all {len(problems)} clips){how}"
    advice = "; mend them, or leave them out with --skip-bad" if good else ""
    return (
        "\n  ".join(
            [f"{len(problems)} of {len(problems) + good} clips in {path} are bad{advice}:", *problems]
        )
        + how
    )


def report_faults(source: Source, faults: list[str], hopeless: bool) -> str:
    """The error for a source whose annotations do not fit it. If `hopeless`, skipping would not help."""
    if len(faults) < 2:
        return faults[0] if faults else f"{source.path}: it holds no annotated recordings"
    advice = "" if hopeless else "; mend them, or leave their files out with --skip-bad"
    return "\n  ".join([f"{source.path} has {len(faults)} faults{advice}:", *faults[:_SHOWN_FAULTS]])


def _attempt(place: str, read: Callable[[], Clip]) -> Packed | ValueError:
    try:
        clip = read()
        with naming(place):
            return pack(clip)
    except ValueError as error:
        return error.with_traceback(None)


def read_entry(entry: Entry, hints: Hints) -> Clip:
    return choose_joints(read_path(Path(entry.path), hints), hints)


def _read_entry(entry: Entry, hints: Hints) -> _Result:
    outcome = _attempt(entry.path, partial(read_entry, entry, hints))
    splits = [entry.split] if entry.split else []
    is_ntu = entry.path.lower().endswith(".skeleton")
    return _Result(entry.id, entry.path, outcome, splits, entry.label, entry.loose, may_be_empty=is_ntu)


def _list_archives(source: Source, ignored: frozenset[str]) -> Iterator[tuple[str, ArchivedClip]]:
    """Each clip, with its place for messages."""
    for archive in source.archives:
        for archived in read_archive(archive):
            if not is_ignored(archived.id, ignored):
                yield f"{archive}: clip {archived.id}", archived


def _read_archives(clips: Iterable[tuple[str, ArchivedClip]], hints: Hints) -> Generator[_Result, None, None]:
    for place, archived in clips:
        outcome = _attempt(place, partial(_read_archived, place, archived, hints))
        yield _Result(archived.id, place, outcome, archived.splits)


def _read_archived(place: str, archived: ArchivedClip, hints: Hints) -> Clip:
    with naming(place):
        return choose_joints(make_clip(archived.read(), archived.id, hints), hints)
