"""`astm-fast show`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from astm_fast.cli.data_options import FormatOption, JointsOption
from astm_fast.cli.model_options import Imports, import_models
from astm_fast.cli.predict import LayoutName, Scored
from astm_fast.cli.video_options import EstimatorOption, MaxPeopleOption, PoseModelOption


def show(
    file: Annotated[Path, Argument(help="A clip: a file, a folder of frames, or a video.")],
    out: Annotated[
        Path | None,
        Option("--out", metavar="FILE", help="By default the clip's name with .gif, in this folder."),
    ] = None,
    layout: LayoutName = None,
    joints: JointsOption = None,
    scored: Scored = None,
    format: FormatOption = None,
    fps: Annotated[float | None, Option(help="Frames a second; by default the file's, or 25.")] = None,
    estimator: EstimatorOption = None,
    pose_model: PoseModelOption = None,
    max_people: MaxPeopleOption = None,
    imports: Imports = None,
) -> None:
    """Draw a clip as a GIF, with its bones and joint numbers."""
    from astm_fast.data.detect import Hints
    from astm_fast.data.loading.sampling import read_alone
    from astm_fast.data.loading.sources import layout_file_near
    from astm_fast.data.pipeline.measures import find_up
    from astm_fast.data.readers.errors import naming
    from astm_fast.files import write_atomically
    from astm_fast.report.skeletons import clip_gif
    from astm_fast.video import PoseOptions, is_video, keypoint_file

    if out is not None and out.suffix.lower() != ".gif":
        raise ValueError(f"{out}: the name must end in .gif")
    import_models(imports)
    poses = PoseOptions(estimator=estimator, pose_model=pose_model, max_people=max_people)
    keypoints = keypoint_file(file, poses) if is_video(file) and not file.is_dir() else file
    hints = Hints.of(
        layout or layout_file_near(keypoints.parent), scored, None, None, {"part": joints}, format=format
    )
    clip, _ = read_alone(keypoints, hints)
    with naming(file):
        skeleton = clip.require_layout()
        up = find_up(list(clip.points[..., : clip.dims]), skeleton)
        gif = clip_gif(
            replace(clip, layout=replace(skeleton, up=up)), (clip.fps or 25.0) if fps is None else fps
        )
    target = out or Path(f"{file.stem if file.is_file() else file.resolve().name}.gif")
    if out is None and target.exists():
        raise ValueError(f"{target} exists already; give --out, which may replace a file")
    target.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(target, gif)
    people, frames = clip.points.shape[:2]
    typer.echo(f"{target}: {frames} frames, {people} tracked, {clip.dims}D, layout {skeleton.name}")
