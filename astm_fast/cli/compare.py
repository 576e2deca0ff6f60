"""`astm-fast compare`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from astm_fast.cli.evaluate import AsJson, Corrupt
from astm_fast.cli.model_options import Device, Imports, import_models
from astm_fast.cli.rows import Row, print_csv
from astm_fast.cli.tables import latex, markdown

_FORMATS = ("markdown", "csv", "latex")
_TITLES = {
    "top1": "top-1",
    "top5": "top-5",
    "mean_class": "mean class",
    "f1": "F1",
    "map": "mAP",
    "frame_accuracy": "frames right",
}
_OF_RECORDINGS = ("f1", "map", "frame_accuracy")


def compare(
    runs: Annotated[
        list[str],
        Argument(help="A row each: a run; or its seeds, as a folder, a quoted pattern or joined by commas."),
    ],
    data: Annotated[Path | None, Option(help="Labelled clips; by default each run's own.")] = None,
    metric: Annotated[
        str | None,
        Option(help="top1 (the default), top5 or mean_class; for recordings f1, map or frame_accuracy."),
    ] = None,
    split: Annotated[
        str | None, Option(help="test, val, train, all or folds; by default folds if all runs have them.")
    ] = None,
    corrupt: Corrupt = None,
    format: Annotated[
        str | None, Option(metavar="|".join(_FORMATS), help="Print only the table, in this form.")
    ] = None,
    device: Device = "auto",
    as_json: AsJson = False,
    imports: Imports = None,
) -> None:
    """Tabulate runs with their scores and sizes, and test each against the first."""
    from astm_fast import evaluation

    if (format := format and format.lower()) not in (None, *_FORMATS):
        raise ValueError(f"unknown format {format!r}; expected one of {', '.join(_FORMATS)}")
    if format and as_json:
        raise ValueError("choose one of --format and --json")
    import_models(imports)
    corrupt = corrupt and corrupt.lower()
    result = evaluation.compare(*runs, data=data, metric=metric, corrupt=corrupt, split=split, device=device)
    if as_json:
        return typer.echo(json.dumps(result, indent=2))
    if format == "csv":
        return print_csv(_flat(row, result["metric"]) for row in result["rows"])
    typer.echo((latex if format == "latex" else markdown)(_table(result)))
    if not format and "test" in result:
        _print_test(result)


def _flat(row: Row, metric: str) -> Row:
    test, (low, high) = row["against_first"] or {}, row["interval"] or (None, None)
    flat = {"run": row["name"], "seeds": len(row["seeds"]), "folds": row["folds"], "scored": row["scored"]}
    flat |= {metric: row["score"], "low": low, "high": high}
    flat |= {key: row[key] for key in ("sd", "duplicates", "duplicate_free", "parameters", "flops")}
    flat |= {"difference": test.get("difference")}
    flat |= {f"difference_{key}": test.get(key) for key in ("low", "high")}
    return flat | {"p": None if test.get("p") is None else f"{test['p']:.3g}", "test": test.get("test")}


def _table(result: dict[str, Any]) -> list[list[str]]:
    """Scores are in percent. A column that says nothing of any row is left out."""
    metric, rows = result["metric"], result["rows"]

    def column(values: list[Any], text: Callable[[Any], str]) -> list[str]:
        return ["" if value is None else text(value) for value in values]

    def of(key: str) -> list[Any]:
        return [row[key] for row in rows]

    tests = [test or {} for test in of("against_first")]
    seeds, folds = [len(own) for own in of("seeds")], of("folds")
    columns = {
        "run": of("name"),
        "seeds": column(seeds, str) if max(seeds) > 1 else [],
        "folds": column([count if count > 1 else None for count in folds], str),
        "recordings" if metric in _OF_RECORDINGS else "clips": column(of("scored"), "{:,}".format),
        f"{_TITLES[metric]}, %": column(of("score"), _percent),
        "95% interval": column(of("interval"), lambda ends: " to ".join(map(_percent, ends))),
        "SD": column(of("sd"), _percent),
        "duplicates": column([count or None for count in of("duplicates")], "{:,}".format),
        "without them, %": column(of("duplicate_free"), _percent),
        "parameters": column(of("parameters"), "{:,}".format),
        "GFLOPs": column(of("flops"), lambda flops: f"{flops / 1e9:.3g}"),
        "against first": column([test.get("difference") for test in tests], lambda gap: f"{100 * gap:+.1f}"),
        "p": column([test.get("p") for test in tests], lambda p: f"{p:.3f}" if p >= 0.001 else "<0.001"),
    }
    return list(map(list, zip(*([name, *own] for name, own in columns.items() if any(own)), strict=True)))


def _percent(share: float) -> str:
    return f"{100 * share:.1f}"


def _print_test(result: dict[str, Any]) -> None:
    """Of two sides, in words."""
    first, second = result["rows"]
    typer.echo(f"\nA is {first['name']}, and B is {second['name']}.")
    count, over_seeds = len(result["seeds"]), result["test"] == "seeds"
    if over_seeds:
        rows = [*zip(result["seeds"], result["a"], result["b"], strict=True)]
        typer.echo(f"{'seed':>10} {'A':>8} {'B':>8} {'A - B':>7}")
        for seed, a, b in [*rows, ("mean", first["score"], second["score"])]:
            typer.echo(f"{seed:>10} {a:8.2%} {b:8.2%} {100 * (a - b):+7.2f}")
    mean, low, high = (f"{100 * result[key]:+.2f}" for key in ("difference", "low", "high"))
    what = "Mean difference" if over_seeds else "A - B"
    typer.echo(f"{what} in {result['metric']}: {mean} points, 95% interval {low} to {high}")
    if result["test"] == "mcnemar":
        line = "Only A is right on {only_a} clips, and only B on {only_b}. McNemar's exact test: p = {p:.3g}"
        typer.echo(line.format(**result))
    elif result["t"] is None:
        typer.echo("Every pair differs by the same amount, so a t-test has no spread to go by.")
    elif over_seeds:
        typer.echo(f"Paired t-test: t({count - 1}) = {result['t']:.2f}, p = {result['p']:.3g}")
    else:
        typer.echo("Paired t-test over the {test}: t = {t:.2f}, p = {p:.3g}".format(**result))
    if not over_seeds:
        typer.echo(
            "That compares these two models. To compare their settings, train each with several seeds."
        )
