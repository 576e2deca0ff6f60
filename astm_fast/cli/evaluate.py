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

Split = Annotated[str, Option(help="test, val, train or all.")]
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
    split: Split = "test",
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
    imports: Imports = None,
) -> None:
    """Score a run: accuracy on clips; frame accuracy, F1 and mean average precision on recordings."""
    from astm_fast import distributed
    from astm_fast.evaluation import Evaluator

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
        summary = evaluator.summary(corrupt, crops, seed)
    if not distributed.is_main():
        return
    if as_json:
        typer.echo(json.dumps(summary, indent=2))
    else:
        print_scores(summary, f"{split}, {corrupt}" if corrupt else split)


def print_scores(summary: dict[str, Any], title: str) -> None:
    noun = "recording" if "recordings" in summary else "clip"
    if noun == "recording":
        _print_timeline_scores(summary, title)
    elif summary["clips"]:
        _print_clip_scores(summary, title)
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


def _print_timeline_scores(summary: dict[str, Any], title: str) -> None:
    counts = "{recordings:,} recordings, {actions:,} actions, {found:,} found".format(**summary)
    typer.echo(f"{title}: {counts}; {summary['frame_accuracy']:.1%} of the frames are right")
    typer.echo(" IoU     F1  precision  recall    mAP")
    for iou in summary["f1"]:
        f1, precision, recall, mean = (summary[key][iou] for key in ("f1", "precision", "recall", "map"))
        typer.echo(f"{iou:>4} {f1:6.3f} {precision:10.3f} {recall:7.3f} {mean:6.3f}")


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
