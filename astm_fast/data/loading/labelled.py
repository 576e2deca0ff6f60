"""Reading cut clips whose classes, and perhaps groups, stand in a table."""

from dataclasses import replace
from typing import Any, BinaryIO

from astm_fast.data.classes import choose_labels, class_key
from astm_fast.data.detect import Hints
from astm_fast.data.loading.conversion import ProgressCallback, convert, is_ignored, report_faults
from astm_fast.data.loading.matching import Matched
from astm_fast.data.loading.sources import Source


def convert_labelled(
    matched: Matched,
    source: Source,
    file: BinaryIO,
    hints: Hints,
    ignored: frozenset[str],
    skip_bad: bool,
    workers: int | None,
    progress: ProgressCallback | None,
) -> dict[str, Any]:
    """As `convert`. A clip that has no row is left out, unless its folder is one of the table's classes."""
    clips = [entry for entry in source.clips if not is_ignored(entry.id, ignored)]
    labelled, groups, faults = [], {}, list(matched.faults)
    for entry in matched.entries(clips):
        first, *others = matched.rows[entry.id]
        stated = class_key(first.annotation.label), first.annotation.group
        if odd := [
            row for row in others if (class_key(row.annotation.label), row.annotation.group) != stated
        ]:
            faults.append(
                f"{odd[0]}: {first.annotation.place} gives {entry.id} another label or group; a clip has "
                "one, and the actions of an uncut recording need a start and an end"
            )
        elif first.annotation.label:
            labelled.append(entry._replace(label=first.annotation.label, loose=False))
            groups[entry.id] = class_key(first.annotation.group)
    if (faults and not skip_bad) or not labelled:
        raise ValueError(report_faults(source, faults, skip_bad or not labelled))
    has_groups, classes = any(groups.values()), {class_key(entry.label or "") for entry in labelled}
    if not has_groups:
        unlisted = (entry for entry in clips if entry.id not in matched.rows)
        labelled += [entry for entry in unlisted if class_key(entry.label or "") in classes]

    labels = choose_labels([None] * len(labelled), [entry.label for entry in labelled], [])
    spelled = {entry.id: entry._replace(label=label) for entry, label in zip(labelled, labels, strict=True)}
    kept = replace(source, clips=[spelled[entry.id] for entry in clips if entry.id in spelled])
    index = convert(kept, file, hints, ignored, skip_bad, workers, progress)
    index["origin"]["skipped"] += faults
    if rest := [entry.id for entry in clips if entry.id not in spelled]:
        index["origin"]["notes"] = [f"{len(rest)} clips have no label and are left out, such as {rest[0]}"]
    return index | ({"groups": [groups[name] for name in index["ids"]]} if has_groups else {})
