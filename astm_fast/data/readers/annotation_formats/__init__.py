"""What annotation tools write. Each format has a sign that tells its files, and a reader of their rows."""

import math
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from astm_fast.data.limits import check_file
from astm_fast.data.readers.annotation_formats import boris, documents, frame_labels, tables
from astm_fast.data.readers.annotation_formats.common import Context, Head
from astm_fast.data.readers.annotations import Annotation, clean_cell
from astm_fast.data.readers.errors import naming


class Format(NamedTuple):
    """A file is of this format if it has one of the `suffixes`, and `sign` is true of its start."""

    name: str
    suffixes: tuple[str, ...]
    sign: Callable[[Head], object]
    read: Callable[[Path, Context], Iterable[Annotation]]


_CSV = (".csv", ".tsv")
ACTIONS = Format("a table of actions", _CSV, tables.is_action_table, tables.read_action_table)
LABELS = Format("a table of labels", _CSV, tables.is_label_table, tables.read_label_table)
# Its files are recordings too.
SIMBA = Format("SimBA", _CSV, frame_labels.is_simba, frame_labels.read_simba)
FORMATS = (
    Format("BORIS", _CSV, boris.is_boris, boris.read_boris),
    Format("ELAN", (".eaf",), documents.is_elan, documents.read_elan),
    Format("Label Studio", (".json",), documents.is_label_studio, documents.read_label_studio),
    Format("CVAT", (".xml",), documents.is_cvat, documents.read_cvat),
    Format("Audacity", (".txt",), tables.is_audacity, tables.read_audacity),
    Format("ActivityNet", (".json",), documents.is_activitynet, documents.read_activitynet),
    Format("MS-TCN", (".txt",), frame_labels.is_ms_tcn, frame_labels.read_ms_tcn),
    SIMBA,
    Format("a table of 0 and 1", _CSV, frame_labels.is_one_hot, frame_labels.read_one_hot),
    ACTIONS,
    LABELS,
)
FORMAT_NAMES = ", ".join(form.name for form in FORMATS)
_SUFFIXES = {suffix for form in FORMATS for suffix in form.suffixes}


def annotation_format(path: str | os.PathLike[str], vouched: bool = False) -> Format | None:
    """The format whose sign a file bears.

    If the user has `vouched` that it holds annotations, a table needs no sign, and reading it says what it
    lacks.
    """
    suffix = os.path.splitext(path)[1].lower()
    if suffix in _SUFFIXES and os.path.isfile(path):
        with suppress(OSError):  # whoever reads the file says why that fails
            head = Head(Path(path), vouched)
            for form in FORMATS:
                if suffix in form.suffixes and form.sign(head):
                    return form
    return ACTIONS if vouched and suffix in _CSV and not os.path.isdir(path) else None


def read_annotation_file(path: Path, form: Format, context: Context) -> list[Annotation]:
    """The file's rows. Every fault is a `ValueError` that names the file."""
    with naming(path):
        check_file(path)
        try:
            return list(map(_checked, form.read(path, context)))
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"it is not laid out as {form.name} writes it ({error!r})") from None


def _checked(row: Annotation) -> Annotation:
    if row.start is not None and row.end is not None and not 0 <= row.start <= row.end < math.inf:
        raise ValueError(f"{row.place}: it starts at {row.start:g} and ends at {row.end:g}")
    return row._replace(label=clean_cell(row.label, row.place))
