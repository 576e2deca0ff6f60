"""`astm-fast train`."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from astm_fast.cli.data_options import (
    AnnotationsOption,
    FormatOption,
    FpsOption,
    GroupOption,
    IgnoreOption,
    JointsOption,
    LayoutOption,
    ProtocolOption,
    ScoredOption,
    SkipBadOption,
    TierOption,
)
from astm_fast.cli.evaluate import print_scores
from astm_fast.cli.model_options import Imports, import_models
from astm_fast.cli.video_options import EstimatorOption, MaxPeopleOption, PoseModelOption

Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run that is in the folder.")]
Report = Annotated[bool, Option(help="End by writing report.html.")]


def _setting(text: str, metavar: str | None = None, *names: str) -> Any:
    return Option(*names, help=text, metavar=metavar, show_default=False)


def train(
    context: typer.Context,
    data: Annotated[
        Path | None,
        Argument(help="A folder, a file or a store of labelled clips, videos or annotated recordings."),
    ] = None,
    out: Annotated[Path, Option("--out", metavar="RUN", help="The run's folder.")] = Path("run"),
    model: Annotated[
        str | None,
        _setting(
            "astmnet (default), ctrgcn, stgcnpp, stgcn, agcn, ems-agcn, mb-agcn, pose-tcn, or your own."
        ),
    ] = None,
    preset: Annotated[str | None, _setting("quick, shallow, small, light or paper; else chosen.")] = None,
    streams: Annotated[str | None, _setting("A model for each of joint,bone,...; + stacks streams.")] = None,
    fusion_weights: Annotated[str | None, _setting("paper (default), fitted, or numbers.")] = None,
    recipe: Annotated[str | None, _setting("default, best (slower), paper1 or paper2.")] = None,
    epochs: Annotated[int | None, _setting("Passes over the training clips; else chosen.")] = None,
    batch_size: Annotated[int | None, _setting("Clips in a step, over all processes.")] = None,
    learning_rate: Annotated[
        float | None, _setting("The peak rate.", None, "--learning-rate", "--lr")
    ] = None,
    seed: Annotated[int | None, _setting("For weights, order and augmentation; not the split.")] = None,
    layout: LayoutOption = None,
    joints: JointsOption = None,
    fps: FpsOption = None,
    format: FormatOption = None,
    protocol: ProtocolOption = None,
    group: GroupOption = None,
    folds: Annotated[
        str | None, _setting("Cross-validate: a number of folds, or one for each --group.", "N|group")
    ] = None,
    annotations: AnnotationsOption = None,
    tier: TierOption = None,
    ignore: IgnoreOption = None,
    scored: ScoredOption = None,
    skip_bad: SkipBadOption = None,
    estimator: EstimatorOption = None,
    pose_model: PoseModelOption = None,
    max_people: MaxPeopleOption = None,
    init: Annotated[
        Path | None, _setting("Fine-tune this run, or a checkpoint of an original.", "RUN")
    ] = None,
    device: Annotated[str | None, _setting("auto (default), cpu, cuda or cuda:N.")] = None,
    precision: Annotated[str | None, _setting("auto (default), fp32, bf16 or fp16.")] = None,
    workers: Annotated[
        int | None, _setting("Members and folds that train at once on a CPU; else chosen.")
    ] = None,
    config: Annotated[Path | None, _setting("A YAML file of settings; flags go on top.", "FILE")] = None,
    assignments: Annotated[
        list[str] | None, _setting("Any setting; repeatable.", "KEY=VALUE", "--set")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the run's last checkpoint.")] = False,
    overwrite: Overwrite = False,
    report: Report = True,
    imports: Imports = None,
) -> None:
    """Train a model and score it. Its size and the steps follow from the data, unless you give them."""
    from astm_fast.training.config import parse_assignments
    from astm_fast.training.settings import Settings

    import_models(imports)
    flags = {
        key: value for key, value in context.params.items() if hasattr(Settings, key) and value is not None
    }
    settings = parse_assignments(assignments or []) | flags
    train_and_report(
        data, out, report, imports or (), config=config, resume=resume, overwrite=overwrite, **settings
    )


def train_and_report(
    data: Path | str | None, out: Path, report: bool, imports: Sequence[str] = (), **arguments: Any
) -> None:
    from astm_fast import training
    from astm_fast.distributed import is_main

    try:
        run = training.train(data, out, **arguments)
    except KeyboardInterrupt:
        if is_main() and training.Run(out).latest().started():
            command = ["astm-fast", "train", "--out", str(out), "--resume"]
            for module in imports:
                command += ["--import", module]
            typer.echo(f"Stopped. To go on: {shlex.join(command)}", err=True)
        raise typer.Exit(130) from None
    if not is_main():
        return
    scores = run.scores()
    for split in [name for name in ("folds", "test") if name in scores] or scores:
        print_scores(scores[split], split)
    typer.echo(f"Run: {run}")
    if report:
        from astm_fast.report import write_report

        page = write_report(run.path, device=arguments.get("device", run.settings().device))
        typer.echo(f"Report: {page}")
