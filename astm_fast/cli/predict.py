"""`astm-fast predict`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, fields, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from astm_fast.cli.data_options import FormatOption, FpsOption
from astm_fast.cli.live import from_standard_input, print_live
from astm_fast.cli.model_options import (
    Device,
    Imports,
    MinFamiliarity,
    PictureOption,
    Precision,
    import_models,
    parse_picture,
)
from astm_fast.cli.predict_explain import (
    AgainstOption,
    ExplainOption,
    check_explain_flags,
    draw_explanation,
    only_clip,
)
from astm_fast.cli.predict_video import (
    CameraOption,
    OverlayOption,
    check_overlay_flag,
    draw_overlay,
    from_camera,
    keypoint_files,
    reading_of,
)
from astm_fast.cli.rows import TOTAL_FIELDS, Row, describe, print_csv, print_json, print_text, totals
from astm_fast.cli.video_options import EstimatorOption, MaxPeopleOption, PoseModelOption

if TYPE_CHECKING:
    from astm_fast.data import Clip
    from astm_fast.inference import Recognizer
    from astm_fast.video import PoseOptions

LayoutName = Annotated[str | None, Option("--layout", metavar="NAME|FILE", help="The clips' skeleton.")]
Scored = Annotated[bool | None, Option(help="Whether a third channel is a confidence, if files do not say.")]

_MERGES_REPETITIONS = (
    "This run counts repetitions that touch as one action. `astm-fast count FILE --run RUN` keeps them "
    "apart, and so does a new run on annotated recordings."
)


def predict(
    run: Annotated[Path, Argument(help="A run's folder, a checkpoint, or an .astm export.")],
    files: Annotated[
        list[Path] | None,
        Argument(help="Clips, videos or folders of them; or - to read a frame a line, as JSON, live."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    top: Annotated[int, Option(min=1, metavar="K", help="How many of the likeliest classes to give.")] = 3,
    crops: Annotated[int, Option(min=1, metavar="N", help="Average this many temporal crops.")] = 1,
    min_familiarity: MinFamiliarity = None,
    timeline: Annotated[
        bool,
        Option(
            "--timeline", help="Find the actions in long recordings. A run trained on such does so anyway."
        ),
    ] = False,
    summary: Annotated[
        bool, Option("--summary", help="In place of a timeline's actions, give each class's count and time.")
    ] = False,
    events: Annotated[
        bool, Option("--events", help="With -, print only when an action starts or ends.")
    ] = False,
    delay: Annotated[
        int | None, Option(help="With -, frames to wait before an event; longer is more often right.")
    ] = None,
    fps: FpsOption = None,
    format: FormatOption = None,
    window: Annotated[
        int | None, Option(help="Frames in a sliding window; by default as in training.")
    ] = None,
    hop: Annotated[int | None, Option(help="Frames between two windows.")] = None,
    together: Annotated[
        bool | None,
        Option("--together/--apart", help="In windows, label people as one scene, or each alone."),
    ] = None,
    overlay: OverlayOption = None,
    explain: ExplainOption = None,
    against: AgainstOption = None,
    camera: CameraOption = None,
    estimator: EstimatorOption = None,
    pose_model: PoseModelOption = None,
    max_people: MaxPeopleOption = None,
    layout: LayoutName = None,
    scored: Scored = None,
    picture: PictureOption = None,
    device: Device = "cpu",
    precision: Precision = "fp32",
    imports: Imports = None,
) -> None:
    """Classify clips, find the actions in long recordings, or follow a live stream."""
    files = files or []
    live = camera is not None or Path("-") in files
    if bool(files) == (camera is not None):
        raise ValueError("give either files or --camera")
    if overlay:
        check_overlay_flag(files, overlay)
    check_explain_flags(explain, against, files, live)
    if as_json and as_csv:
        raise ValueError("give --json or --csv, not both")
    if live and (len(files) > 1 or timeline or summary or as_csv):
        source = "-" if camera is None else "--camera"
        raise ValueError(
            f"{source} stands alone, with no other file, --timeline, --summary or --csv; it prints JSON lines"
        )
    if live and format:
        raise ValueError("--format is for files; a live stream has a frame a line, as JSON")
    if not live and (events or delay is not None):
        raise ValueError("--events and --delay are for a live stream; --timeline finds the actions in a file")

    from astm_fast.inference import Recognizer, Segment
    from astm_fast.layouts import get_layout
    from astm_fast.video import Camera, PoseOptions

    import_models(imports)
    recognizer = Recognizer.load(run, device, precision)
    timeline = timeline or summary or recognizer.task.per_frame
    if (live or timeline) and crops > 1:
        raise ValueError("--crops is for whole clips; windows overlap already")
    if not (live or timeline) and (window, hop, together) != (None, None, None):
        raise ValueError("--window, --hop, --together and --apart need --timeline or -")
    reading: Any = {"layout": layout and get_layout(layout), "scored": scored, "fps": fps}
    reading["picture"] = parse_picture(picture)
    trained_with = recognizer.checkpoint.reading.get("estimator")
    poses = PoseOptions(
        estimator=estimator, pose_model=pose_model, max_people=max_people, trained_with=trained_with
    )
    windows: Any = {"window": window, "hop": hop, "together": together, "min_familiarity": min_familiarity}
    start_stream = partial(recognizer.stream, **windows, unknown=True, delay=delay)
    if camera is not None:
        with Camera(camera, poses) as opened:
            stream = start_stream(**reading_of(opened))
            return print_live(stream, from_camera(stream, opened), top, events)
    if live:
        stream = start_stream(**reading)
        return print_live(stream, from_standard_input(stream, fps), top, events)

    faults: list[str] = []
    clips: Iterable[Clip] = read_all(recognizer, files, reading | {"format": format}, poses, faults)
    if explain:
        clips = only_clip(clips, files[0])
    rows: Iterable[Row]
    printed: Iterable[Row]
    header: Sequence[str] = ()
    if timeline:
        timelines = ((clip.name, clip.fps, _segments(recognizer, clip, windows)) for clip in clips)
        rows = (row for *_, actions in timelines for row in actions)
        header = ["file", *(field.name for field in fields(Segment))]
    else:
        rows = _classify(recognizer, clips, crops, top, min_familiarity)
    if summary:
        if not recognizer.checkpoint.has_phases:
            typer.echo(_MERGES_REPETITIONS, err=True)
        found = list(timelines)
        rows, header = [row for *_, actions in found for row in actions], TOTAL_FIELDS
        printed = [
            row
            for file, rate, actions in found
            for row in totals(
                file, recognizer.classes, actions, bool(rate or recognizer.checkpoint.frame_rate)
            )
        ]
    else:
        printed = rows = list(rows) if overlay or explain else rows
    if as_json:
        print_json(printed)
    elif as_csv:
        print_csv(printed, header)
    else:
        print_text(printed)
    refuse(faults)
    if overlay:
        draw_overlay(files[0], poses, rows, overlay)
    if explain:
        draw_explanation(run, recognizer, clips, rows, against, explain)


def refuse(faults: list[str]) -> None:
    """Raise one error for all the bad files, if there are any."""
    if faults:
        raise ValueError(
            faults[0] if len(faults) == 1 else "\n  ".join([f"{len(faults)} bad files:", *faults])
        )


def read_all(
    recognizer: "Recognizer", files: list[Path], reading: Row, poses: "PoseOptions", faults: list[str]
) -> Iterator["Clip"]:
    """Each good clip, named by its path. A bad one goes into `faults`, and does not stop the rest."""
    from astm_fast.data import list_clips
    from astm_fast.data.loading.sources import layout_file_near
    from astm_fast.layouts import get_layout
    from astm_fast.video import list_videos

    @cache
    def layout_in(folder: Path) -> Any:
        return reading["layout"] or ((file := layout_file_near(folder)) and get_layout(file))

    paths: list[Path] = []
    for given in files:
        found = (list_videos(given) or list_clips(given, reading["format"])) if given.is_dir() else [given]
        if not found:
            faults.append(f"{given}: it holds no clips")
        paths += found
    for path, file in keypoint_files(paths, poses):
        if isinstance(file, ValueError):
            faults.append(str(file))
            continue
        try:
            # A video's keypoints state their layout, and are in our own format.
            own = {"layout": layout_in(path.parent)} if file == path else {"layout": None, "format": None}
            yield replace(recognizer.read(file, **reading | own), name=str(path))
        except ValueError as error:
            faults.append(str(error).replace(str(file), str(path)))


def _segments(recognizer: "Recognizer", clip: "Clip", windows: Row) -> list[Row]:
    segments = recognizer.timeline(clip, **windows)
    if not segments:
        typer.echo(f"{clip.name}: no action was found", err=True)
    return [{"file": clip.name} | asdict(segment) for segment in segments]


def _classify(
    recognizer: "Recognizer", clips: Iterable["Clip"], crops: int, top: int, min_familiarity: float | None
) -> Iterator[Row]:
    for clip, prediction in recognizer.classify(clips, crops, min_familiarity):
        recognizer.warn_if_long(clip, prediction)
        yield {"file": clip.name} | describe(prediction, top)
