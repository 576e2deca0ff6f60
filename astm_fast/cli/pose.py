"""`astm-fast pose`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from astm_fast.cli.model_options import Imports, import_models
from astm_fast.cli.video_options import EstimatorOption, MaxPeopleOption, PoseModelOption


def pose(
    videos: Annotated[Path, Argument(help="A video, or a folder of them.")],
    out: Annotated[Path, Option("--out", metavar="FOLDER", help="Gets an .npz file for each video.")],
    estimator: EstimatorOption = None,
    pose_model: PoseModelOption = None,
    max_people: MaxPeopleOption = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files that have other content.")] = False,
    imports: Imports = None,
) -> None:
    """Turn videos into keypoint files."""
    from astm_fast.video import PoseOptions, write_keypoints

    import_models(imports)
    options = PoseOptions(estimator=estimator, pose_model=pose_model, max_people=max_people)
    written, faults = write_keypoints(videos, out, options, overwrite=overwrite)
    if written:
        typer.echo(f"Keypoints of {written:,} video{'s' if written > 1 else ''}: {out}")
    if faults:
        raise ValueError(
            faults[0] if len(faults) == 1 else "\n  ".join([f"{len(faults)} bad videos:", *faults])
        )
