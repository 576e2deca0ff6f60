"""`astm-fast evaluate`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from astm_fast.cli.data_options import (
    AnnotationsOption,
    FormatOption,
    FpsOption,
    LayoutOption,
    ProtocolOption,
    ScoredOption,
    SkipBadOption,
    TierOption,
)
from astm_fast.cli.model_options import Device, Imports, MinFamiliarity, Precision, import_models
from astm_fast.cli.rows import print_csv

Corrupt = Annotated[
    str | None,
    Option(metavar="rnd|cfo|ni|legs", help="Drop joints, hide the hands, add noise, or hide the legs."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON, with accuracies as fractions.")]


def evaluate(
    run: Annotated[Path, Argument(help="A run's folder, or a checkpoint.")],
    data: Annotated[
        Path | None, Argument(help="Labelled clips or recordings; by default the run's own.")
    ] = None,
    split: Annotated[
        str, Option(help="test, val, train, all, or the folds of a run that has them.")
    ] = "test",
    protocol: ProtocolOption = None,
    layout: LayoutOption = None,
    scored: ScoredOption = None,
    skip_bad: SkipBadOption = None,
    fps: FpsOption = None,
    format: FormatOption = None,
    annotations: AnnotationsOption = None,
    tier: TierOption = None,
    members: Annotated[str | None, Option(metavar="A,B", help="Fuse only these members.")] = None,
    crops: Annotated[int, Option(help="Average this many temporal crops.")] = 1,
    corrupt: Corrupt = None,
    seed: Annotated[int, Option(help="The corruption's seed.")] = 0,
    min_familiarity: MinFamiliarity = None,
    device: Device = "auto",
    precision: Precision = "fp32",
    as_json: AsJson = False,
    as_csv: Annotated[bool, Option("--csv", help="Print a row for each clip or recording.")] = False,
    imports: Imports = None,
) -> None:
    """Score a run: accuracy on clips; frame accuracy, F1 and mean average precision on recordings."""
    from astm_fast import distributed
    from astm_fast.evaluation import Evaluator
    from astm_fast.evaluation.rows import score_rows

    if as_json and as_csv:
        raise ValueError("choose one of --json and --csv")
    import_models(imports)
    names = [name.strip().lower() for name in members.split(",")] if members else None
    corrupt = corrupt and corrupt.lower()
    evaluator = Evaluator(
        run,
        data,
        split,
        device,
        protocol=protocol,
        members=names,
        layout=layout,
        scored=scored,
        skip_bad=skip_bad,
        fps=fps,
        format=format,
        annotations=annotations,
        tier=tier,
        precision=precision,
        min_familiarity=min_familiarity,
    )
    with distributed.process_group(evaluator.device):
        scores: Any = (score_rows if as_csv else Evaluator.summary)(evaluator, corrupt, crops, seed)
    if not distributed.is_main():
        return
    if as_csv:
        print_csv(scores)
    elif as_json:
        typer.echo(json.dumps(scores, indent=2))
    else:
        title = "folds" if "folds" in scores else split
        print_scores(scores, f"{title}, {corrupt}" if corrupt else title)


def print_scores(summary: dict[str, Any], title: str) -> None:
    noun = "recording" if "recordings" in summary else "clip"
    if noun == "recording":
        _print_timeline_scores(summary, title)
    elif summary["clips"]:
        _print_clip_scores(summary, title)
    if "folds" in summary:
        _print_spread(summary, noun)
    if "unknown" in summary:
        line = (
            "{unknown:.1%} of these clips are called unknown; with those as wrong, top-1 is {top1_known:.1%}."
        )
        typer.echo(line.format(**summary))
    if examples := summary.get("unknown_examples"):
        typer.echo("Of {clips} clips of the class unknown, {rejected:.1%} are rejected.".format(**examples))
    if summary["duplicates"]:
        typer.echo(f"{summary['duplicates']} of these {noun}s are copies of a training {noun}.")
    if untested := summary.get("untested"):
        typer.echo(
            f"The score says nothing about classes that are in no scored {noun}: {', '.join(untested)}"
        )


def _print_spread(summary: dict[str, Any], noun: str) -> None:
    name, text = ("Top-1", "{:.1%}".format) if noun == "clip" else ("F1 at IoU 0.5", "{:.3f}".format)
    spread = summary["spread"]
    typer.echo(f"Each {noun} is scored by the fold that did not train on it, and not by the final model.")
    if noun == "recording" and summary["interval"]:
        typer.echo(f"{name} has the 95% interval {' to '.join(map(text, summary['interval']))}.")
    if spread["sd"] is not None:
        mean, sd, lowest, highest = (text(spread[key]) for key in ("mean", "sd", "lowest", "highest"))
        count = len(summary["folds"])
        typer.echo(f"{name} over {count} folds: mean {mean}, standard deviation {sd}, {lowest} to {highest}.")


def _print_timeline_scores(summary: dict[str, Any], title: str) -> None:
    counts = "{recordings:,} recordings, {actions:,} actions, {found:,} found".format(**summary)
    typer.echo(f"{title}: {counts}; {summary['frame_accuracy']:.1%} of the frames are right")
    typer.echo(" IoU     F1  precision  recall    mAP")
    for iou in summary["f1"]:
        f1, precision, recall, mean = (summary[key][iou] for key in ("f1", "precision", "recall", "map"))
        typer.echo(f"{iou:>4} {f1:6.3f} {precision:10.3f} {recall:7.3f} {mean:6.3f}")
    if "count_error" in summary:  # the stored scores of an older run lack it
        line = (
            "The classes' counts are off by {count_error:.1%} of the true actions; "
            "{counts_within_one:.0%} of the recordings are off by at most one in all."
        )
        typer.echo(line.format(**summary))


def _print_clip_scores(summary: dict[str, Any], title: str) -> None:
    """A row for each member if there are several, one for the run, and one without duplicates."""
    members = summary["members"] if len(summary["members"]) > 1 else {}
    rows = {f"{name} (weight {member['weight']:.2g})": member for name, member in members.items()}
    rows["fused" if members else next(iter(summary["members"]))] = summary
    if summary["duplicates"] and summary["duplicate_free"]:
        rows["  without duplicates"] = summary["duplicate_free"]
    width = max(map(len, [title, *rows]))
    typer.echo(f"{title:<{width}}   clips   top-1   top-5  mean class    top-1, 95% interval")
    for name, row in rows.items():
        scores = f"{row['top1']:7.1%} {row['top5']:7.1%} {row['mean_class']:11.1%}"
        interval = "{:.1%} to {:.1%}".format(*row["interval"])
        typer.echo(f"{name:<{width}} {row['clips']:7} {scores} {interval:>22}")
