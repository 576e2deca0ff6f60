"""From folders and labels to class names."""

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence

from astm_fast.data.protocols import NW_UCLA_CLASSES

# The class folder that holds examples of what to reject, and the label of a rejected clip.
UNKNOWN = "unknown"


def class_key(name: str) -> str:
    """What two spellings of one class share, whatever their case, spacing or accents' form. 1.0 is 1."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", unicodedata.normalize("NFKC", name).casefold().strip())


def is_unknown(name: str) -> bool:
    return name.strip().casefold() == UNKNOWN


def choose_labels(
    folders: Sequence[str | None], own: Sequence[str | None], splits: Iterable[Sequence[int]]
) -> list[str]:
    """Each clip's class, from the folder that it lies in or the label that its file holds.

    Folders decide, unless there is just one and its clips name several classes themselves. Spellings of one
    name are one class, unless they are folders side by side.
    """
    if None not in own and len(set(folders)) == 1 < len(set(own)):
        folders = [None] * len(own)
    pairs = set(zip(folders, own, strict=True))
    if None not in own and len(pairs) > max(len(set(folders)), len(set(own))):
        warnings.warn("the folders are taken as the classes, but the clips' own labels differ", stacklevel=2)
    labels = [folder or label or "" for folder, label in zip(folders, own, strict=True)]

    apart = set()
    for clips in list(splits) or [range(len(labels))]:
        keys = Counter(class_key(folder) for folder in {folders[i] for i in clips} if folder)
        apart |= {key for key, count in keys.items() if count > 1}
    usual: dict[str, str] = {}
    spelling = {
        name: name if class_key(name) in apart else usual.setdefault(class_key(name), name)
        for name, _ in Counter(labels).most_common()
    }
    return [spelling[name] for name in labels]


def order_classes(labels: Iterable[str]) -> list[str]:
    """Class names in their usual order: NW-UCLA's own, numbers by value, anything else alphabetically."""
    names = set(labels)
    if names <= set(NW_UCLA_CLASSES):
        return [name for name in NW_UCLA_CLASSES if name in names]
    return sorted(sorted(names), key=int) if all(map(str.isdecimal, names)) else sorted(names)
