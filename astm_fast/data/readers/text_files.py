"""`.txt` files: Ultralytics' labels of one frame, or a table."""

import re
from itertools import islice
from pathlib import Path

from astm_fast.data.readers import ultralytics
from astm_fast.data.readers.csv_files import read_csv
from astm_fast.data.readers.raw_clip import RawClip

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# Judgements: how much of a file is looked at, and the numbers in a row of data (two joints' x and y).
_SAMPLE_BYTES, _FEWEST_NUMBERS = 1 << 16, 4
# Ultralytics finds at most this many people in a picture (`max_det`), so a longer file is a table.
_MOST_LABELS = 300


def read_text(path: Path) -> RawClip:
    with path.open(encoding="utf-8-sig") as file:
        lines = [line.split() for line in islice(file, _MOST_LABELS + 1) if line.strip()]
    all_numbers = all(re.fullmatch(_NUMBER, word) for words in lines for word in words)
    if 0 < len(lines) <= _MOST_LABELS and all_numbers:
        rows = [list(map(float, words)) for words in lines]
        if ultralytics.are_labels(rows):
            return ultralytics.read_labels(rows)
    return read_csv(path)


def holds_numbers(path: str) -> bool:
    """Whether a text file is data, as opposed to notes: most of its lines are rows of numbers."""
    with open(path, "rb") as file:
        lines = file.read(_SAMPLE_BYTES).decode(errors="replace").splitlines()
    rows = [re.split(r"[\s,;|]+", line.strip()) for line in lines if line.strip()]
    counts = [sum(bool(re.fullmatch(_NUMBER, cell)) for cell in row) for row in rows]
    numeric = sum(
        count >= max(_FEWEST_NUMBERS, len(row) / 2) for count, row in zip(counts, rows, strict=True)
    )
    return numeric > 0 and 2 * numeric >= len(rows)
