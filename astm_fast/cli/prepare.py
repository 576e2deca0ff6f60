"""`astm-fast prepare`."""

from pathlib import Path
from typing import Annotated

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
    reading_progress,
)
from astm_fast.cli.model_options import Imports, import_models
from astm_fast.cli.video_options import EstimatorOption, MaxPeopleOption, PoseModelOption


def prepare(
    source: Annotated[Path, Argument(metavar="SRC", help="A folder of clips, or a data set in one file.")],
    out: Annotated[Path, Option("--out", metavar="STORE", help="The store's folder.")],
    layout: LayoutOption = None,
    joints: JointsOption = None,
    fps: FpsOption = None,
    format: FormatOption = None,
    protocol: ProtocolOption = None,
    group: GroupOption = None,
    annotations: AnnotationsOption = None,
    tier: TierOption = None,
    ignore: IgnoreOption = None,
    scored: ScoredOption = None,
    skip_bad: SkipBadOption = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a store of other data.")] = False,
    workers: Annotated[int | None, Option(min=1, help="Processes that read; by default one a core.")] = None,
    estimator: EstimatorOption = None,
    pose_model: PoseModelOption = None,
    max_people: MaxPeopleOption = None,
    imports: Imports = None,
) -> None:
    """Convert clips into a memory-mapped store."""
    from astm_fast import data
    from astm_fast.video import PoseOptions, keypoints_of

    import_models(imports)
    poses = PoseOptions(estimator=estimator, pose_model=pose_model, max_people=max_people)
    with keypoints_of(source, poses) as clips, reading_progress() as progress:
        store = data.prepare(
            clips,
            out,
            layout=layout,
            joints=joints,
            fps=fps,
            format=format,
            protocol=protocol,
            group=group,
            annotations=annotations,
            tier=tier,
            ignore=ignore,
            scored=scored,
            skip_bad=bool(skip_bad),
            overwrite=overwrite,
            workers=workers,
            progress=progress,
        )
    splits = ", ".join(f"{len(clips):,} {name}" for name, clips in store.splits.items())
    typer.echo(
        f"{out}: {len(store):,} clips ({splits}), {len(store.classes)} classes, "
        f"layout {store.layout.name}, {store.points.nbytes / 1e6:,.1f} MB"
    )
