"""How many wrong training labels a cross-validated run finds.

    python -m benchmarks.wrong_labels DATA WORK [--seed N] [--share 0.05] [--set KEY=VALUE]

DATA has `SPLIT/CLASS/CLIP` files. In a copy under WORK, a seeded share of those that the folds divide is
moved to another class.
"""

import shutil
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from astm_fast import train
from astm_fast.training import Evaluator
from astm_fast.training.config import parse_assignments


def swap_labels(source: Path, target: Path, split: str, share: float, seed: int) -> set[str]:
    """Write the copy, and return the ids of the clips that are in a wrong class there."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    rng, swapped = np.random.default_rng(seed), set()
    clips = [path.relative_to(source) for path in sorted(source.glob(f"{split}/*/*"))]
    classes = sorted({clip.parent for clip in clips})
    for index in rng.permutation(len(clips))[: round(share * len(clips))]:
        clip = clips[index]
        others = [
            folder for folder in classes if folder != clip.parent and folder.parent == clip.parent.parent
        ]
        # Classes may reuse names. More digits keep the clip in its series of takes.
        moved = others[rng.integers(len(others))] / f"{clip.stem}{index:06}{clip.suffix}"
        (target / clip).replace(target / moved)
        swapped.add(moved.with_suffix("").as_posix())
    return swapped


def main(
    data: Path,
    work: Path,
    seed: int = 0,
    share: float = 0.05,
    assignments: Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE")] = None,
) -> None:
    """Swap labels, cross-validate, and count the swapped clips in the report's list."""
    settings: dict[str, Any] = {"folds": 5} | parse_assignments(assignments or [])
    split = "*" if settings.get("pool_splits") else "train"
    copy = work / f"{data.name}-{share}-{seed}{'-pooled' * (split == '*')}"
    swapped = swap_labels(data, copy, split, share, seed)
    run = train(copy, copy.with_name(f"{copy.name}-run"), resume=True, quiet=True, **settings)
    scores = Evaluator(run, split="folds").scores()
    assert swapped <= set(scores.ids)
    found = [scores.ids[row] in swapped for row in scores.suspects()]
    typer.echo(f"{len(swapped)} of {len(scores.ids)} labels are swapped, and {len(found)} clips are listed.")
    for length in (len(swapped), 2 * len(swapped), len(found)):
        typer.echo(f"The first {length} hold {sum(found[:length])}: {sum(found[:length]) / len(swapped):.0%}")


if __name__ == "__main__":
    typer.run(main)
