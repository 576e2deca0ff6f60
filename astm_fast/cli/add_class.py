"""`astm-fast add-class`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from astm_fast.cli.data_options import FormatOption, FpsOption
from astm_fast.cli.model_options import Imports, PictureOption, import_models, parse_picture
from astm_fast.cli.predict import LayoutName, Scored, read_all, refuse
from astm_fast.cli.video_options import EstimatorOption, MaxPeopleOption, PoseModelOption


def add_class(
    run: Annotated[Path, Argument(help="A run's folder, a checkpoint, or an .astm export.")],
    name: Annotated[str, Argument(help='The new class; or "unknown", for examples of what to reject.')],
    files: Annotated[list[Path], Argument(help="Its clips, videos or folders of them; best three or more.")],
    out: Annotated[
        Path | None, Option("--out", metavar="PATH", help="A folder, or a .safetensors, .astm or .onnx file.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace what is at --out or, without --out, the run itself.")
    ] = False,
    fps: FpsOption = None,
    format: FormatOption = None,
    estimator: EstimatorOption = None,
    pose_model: PoseModelOption = None,
    max_people: MaxPeopleOption = None,
    layout: LayoutName = None,
    scored: Scored = None,
    picture: PictureOption = None,
    imports: Imports = None,
) -> None:
    """Teach a run one more class from a few clips, with no training."""
    from astm_fast.engines.choice import with_pytorch
    from astm_fast.inference import Recognizer
    from astm_fast.layouts import get_layout
    from astm_fast.runs.answers import check_new_class
    from astm_fast.runs.exported import is_export
    from astm_fast.runs.storage import EXPORT_SUFFIXES
    from astm_fast.video import PoseOptions

    target = out or run
    if not overwrite and not out:
        raise ValueError(f"give --out for the new run, or --overwrite to change {run} itself")
    if not overwrite and (any(target.iterdir()) if target.is_dir() else target.exists()):
        raise ValueError(f"{target} already exists; choose another --out, or replace it with --overwrite")
    import_models(imports)
    recognizer = Recognizer.load(run)
    check_new_class(recognizer.checkpoint, name)

    reading: Any = {"layout": layout and get_layout(layout), "scored": scored, "fps": fps, "format": format}
    reading["picture"] = parse_picture(picture)
    trained_with = recognizer.checkpoint.reading.get("estimator")
    poses = PoseOptions(
        estimator=estimator, pose_model=pose_model, max_people=max_people, trained_with=trained_with
    )
    faults: list[str] = []
    clips = list(read_all(recognizer, files, reading, poses, faults))
    refuse(faults)
    recognizer = recognizer.with_class(name, clips)

    if is_export(run):
        recognizer.save(target)
    elif target.suffix.lower() in EXPORT_SUFFIXES:
        with_pytorch("export", run).export(recognizer, target)
    else:
        with_pytorch("training.runs", run).save_derived(run, target, recognizer.save, clips)
    typer.echo(f"{target}: {len(recognizer.classes)} classes, with {name!r} from {len(clips)} clips")
