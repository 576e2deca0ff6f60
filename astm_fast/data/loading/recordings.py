"""Reading uncut recordings, with their annotations, into the files of a store."""

from contextlib import closing
from functools import partial
from typing import Any, BinaryIO

from astm_fast.data.actions import Annotated
from astm_fast.data.classes import choose_labels, class_key, order_classes
from astm_fast.data.clip import Clip
from astm_fast.data.detect import Hints
from astm_fast.data.loading import annotating
from astm_fast.data.loading.conversion import ProgressCallback, is_ignored, read_entry, report_faults
from astm_fast.data.loading.matching import Matched
from astm_fast.data.loading.sources import Entry, Source
from astm_fast.data.loading.workers import map_files
from astm_fast.data.readers.errors import naming
from astm_fast.data.store import Packed, StoreWriter, conform, pack

# So many tables are read to tell recordings from cut clips; a judgement.
_SAMPLED_TABLES = 8


def holds_recordings(source: Source, hints: Hints) -> bool:
    """Whether it has tables whose label changes from row to row."""
    tables = [entry for entry in source.clips if entry.path.lower().endswith((".csv", ".tsv"))]
    changes = False
    for entry in tables[:: len(tables) // _SAMPLED_TABLES + 1]:
        clip = _read(entry, hints)
        if entry.loose or isinstance(clip, ValueError) or clip.frame_labels is None:
            continue
        keys = set(map(class_key, set(clip.frame_labels.flat))) - {""}
        if entry.label and class_key(entry.label) in keys:  # its folder is its class
            return False
        changes |= len(keys) > 1 or (len(keys) == 1 and _has_unlabelled_rows(clip))
    return changes


def _has_unlabelled_rows(clip: Clip) -> bool:
    """A clip's class may stand in its first row alone."""
    assert clip.frame_labels is not None
    labelled, seen = (clip.frame_labels != "").any(axis=0), clip.believed().any(axis=(0, 2))
    return bool(labelled.sum() > 1 and (seen & ~labelled).any())


def convert_recordings(
    matched: Matched | None,
    source: Source,
    file: BinaryIO,
    hints: Hints,
    ignored: frozenset[str],
    skip_bad: bool,
    workers: int | None,
    progress: ProgressCallback | None,
) -> dict[str, Any]:
    """As `convert`, with the `matched` rows, or else with the label on each row of the tables.

    A recording with a bad row is bad, since that action would be taught as background.
    """
    rows, bad, notes = (matched.rows, matched.faults, matched.notes) if matched else ({}, [], [])
    entries = [entry for entry in source.clips if not is_ignored(entry.id, ignored)]
    if matched:
        if unnamed := [entry.id for entry in entries if entry.id not in rows]:
            notes.append(
                f"{len(unnamed)} files have no annotations and are left out, such as {unnamed[0]}; "
                "a row with only its name says that nothing happens in a file"
            )
        entries = matched.entries(entries)

    writer = StoreWriter(file)
    splits: dict[str, list[int]] = {}
    annotations: list[Annotated] = []
    seconds: dict[str, float] = {}
    with closing(map_files(partial(_read, hints=hints), entries, workers)) as clips:
        for done, (entry, clip) in enumerate(zip(entries, clips, strict=True), 1):
            if progress:
                progress(done, len(entries))
            if isinstance(clip, Clip):
                seconds[entry.id] = annotating.longest_seconds(clip)
            try:
                subjects = _subjects(entry, clip, rows.get(entry.id), writer.first, notes)
            except ValueError as error:
                bad.append(str(error))
                continue
            for subject, packed in subjects:
                if entry.split:
                    splits.setdefault(entry.split, []).append(len(writer.ids))
                writer.add(entry.id if subject.person is None else f"{entry.id}#{subject.person}", packed)
                annotations.append(Annotated.of(subject.clip, entry.id, subject.person, subject.actions))
    annotating.check_unit(rows, seconds)
    if (bad and not skip_bad) or not writer.ids:
        raise ValueError(report_faults(source, bad, skip_bad or not writer.ids))
    index = writer.recordings_index(*_with_classes(source, annotations), splits)
    index["origin"] = {"skipped": bad, "loose": [], "strays": source.strays, "notes": notes}
    return index


def _read(entry: Entry, hints: Hints) -> Any:
    """The entry's `Clip`, or the `ValueError` that says what is wrong with it."""
    try:
        return read_entry(entry, hints)
    except ValueError as error:
        return error.with_traceback(None)


def _subjects(
    entry: Entry,
    clip: Clip | ValueError,
    rows: list[annotating.Row] | None,
    usual: Clip | None,
    notes: list[str],
) -> list[tuple[annotating.Subject, Packed]]:
    if isinstance(clip, ValueError):
        raise clip
    subjects = annotating.subjects_of_rows(clip, rows, notes) if rows else None
    with naming(entry.path):
        subjects = subjects or annotating.subjects_of_labels(clip)
        return [(subject, conform(pack(subject.clip), usual or clip)) for subject in subjects]


def _with_classes(source: Source, annotations: list[Annotated]) -> tuple[list[Annotated], list[str]]:
    """The annotations with one spelling of each class, and the classes."""
    labels = [action.label for recording in annotations for action in recording.actions]
    if not labels:
        raise ValueError(f"{source.path}: no recording has a labelled action")
    keys = set(map(class_key, labels))
    names = [label.rstrip(".") if class_key(label.rstrip(".")) in keys else label for label in labels]
    spelling = dict(zip(labels, choose_labels([None] * len(names), names, []), strict=True))
    return [recording.relabelled(spelling) for recording in annotations], order_classes(spelling.values())
