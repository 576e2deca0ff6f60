"""`astm-fast compare`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from astm_fast.cli.evaluate import AsJson, Corrupt, Split
from astm_fast.cli.model_options import Device, Imports, import_models


def compare(
    runs_a: Annotated[str, Argument(help="A folder of runs, a quoted pattern, or runs joined by commas.")],
    runs_b: Annotated[str, Argument(help="The same for the other side, with the same seeds.")],
    data: Annotated[Path | None, Option(help="Labelled clips; by default each run's own.")] = None,
    metric: Annotated[
        str | None,
        Option(help="top1 (the default), top5 or mean_class; for recordings f1, map or frame_accuracy."),
    ] = None,
    split: Split = "test",
    corrupt: Corrupt = None,
    device: Device = "auto",
    as_json: AsJson = False,
    imports: Imports = None,
) -> None:
    """Test whether two groups of runs differ, pairing them by seed."""
    from astm_fast import evaluation

    import_models(imports)
    corrupt = corrupt and corrupt.lower()
    result = evaluation.compare(
        runs_a, runs_b, data, metric=metric, corrupt=corrupt, split=split, device=device
    )
    if as_json:
        return typer.echo(json.dumps(result, indent=2))
    count = len(result["seeds"])
    rows = [*zip(result["seeds"], result["a"], result["b"], strict=True)]
    typer.echo(f"{'seed':>10} {'A':>8} {'B':>8} {'A - B':>7}")
    for seed, a, b in [*rows, ("mean", sum(result["a"]) / count, sum(result["b"]) / count)]:
        typer.echo(f"{seed:>10} {a:8.2%} {b:8.2%} {100 * (a - b):+7.2f}")
    mean, low, high = (f"{100 * result[key]:+.2f}" for key in ("difference", "low", "high"))
    typer.echo(f"Mean difference in {result['metric']}: {mean} points, 95% interval {low} to {high}")
    if result["t"] is None:
        typer.echo("Every pair differs by the same amount, so a t-test has no spread to go by.")
    else:
        typer.echo(f"Paired t-test: t({count - 1}) = {result['t']:.2f}, p = {result['p']:.3g}")
