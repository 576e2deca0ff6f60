"""What INT8 costs trained runs, on their test clips: `python -m benchmarks.int8_accuracy RUN [RUN ...]`.

Top-1 is given for the run in float32, for the run in int8, and for its int8 export. Sizes are the exports'.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from astm_fast import Recognizer
from astm_fast.export import export
from astm_fast.training import Evaluator
from benchmarks.results import markdown

COLUMNS = (
    "run",
    "clips",
    "float32",
    "int8",
    "int8 export",
    "answers changed",
    "known changed",
    "MB",
    "MB, int8",
)


def cells(run: Path, folder: Path) -> list[str]:
    evaluator, recognizer = Evaluator(run), Recognizer.load(run)
    clips = [evaluator.store[int(index)] for index in evaluator.indices]
    files = {precision: folder / f"{precision}.astm" for precision in ("fp32", "int8")}
    for precision, file in files.items():
        export(recognizer, file, precision=precision)
    ways = recognizer, Recognizer.load(run, precision="int8"), Recognizer.load(files["int8"])
    predictions = [way.predict_batch(clips) for way in ways]
    labels = np.array([[one.top(1)[0][0] for one in own] for own in predictions])
    known = np.array([[one.known for one in own] for own in predictions])
    top1 = (labels == [clip.label for clip in clips]).mean(1)
    return [
        str(run),
        str(len(clips)),
        *(f"{100 * share:.2f}" for share in top1),
        *(str((answers[0] != answers[2]).sum()) for answers in (labels, known)),
        *(f"{file.stat().st_size / 1e6:.2f}" for file in files.values()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="finished runs on cut clips")
    with tempfile.TemporaryDirectory() as folder:
        rows = [cells(run, Path(folder)) for run in parser.parse_args().runs]
    print("\n".join(markdown(COLUMNS, rows)))


if __name__ == "__main__":
    main()
