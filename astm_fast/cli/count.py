"""`astm-fast count`."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, fields
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from astm_fast.cli.data_options import FormatOption, FpsOption, LayoutOption, ScoredOption
from astm_fast.cli.live import from_standard_input, print_events
from astm_fast.cli.model_options import Imports, import_models
from astm_fast.cli.predict_video import CameraOption, check_overlay_flag, from_camera, reading_of
from astm_fast.cli.rows import print_csv, print_json, span_text
from astm_fast.cli.video_options import EstimatorOption, MaxPeopleOption, PoseModelOption

if TYPE_CHECKING:
    from astm_fast.data import Clip
    from astm_fast.inference import Segment
    from astm_fast.repetitions import Repetition


def count(
    file: Annotated[
        Path | None, Argument(help="A keypoint file or a video; or - to read a frame a line, as JSON, live.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    run: Annotated[
        Path | None, Option("--run", metavar="RUN", help="Label each repetition with this run or export.")
    ] = None,
    everyone: Annotated[
        bool, Option("--everyone", help="Count for each person in a file, not only who exercises longest.")
    ] = False,
    overlay: Annotated[
        Path | None, Option(metavar="FILE", help="Write the video again, with the running count drawn.")
    ] = None,
    camera: CameraOption = None,
    fps: FpsOption = None,
    format: FormatOption = None,
    estimator: EstimatorOption = None,
    pose_model: PoseModelOption = None,
    max_people: MaxPeopleOption = None,
    layout: LayoutOption = None,
    scored: ScoredOption = None,
    imports: Imports = None,
) -> None:
    """Count the repetitions of any exercise, with no training."""
    if (file is None) == (camera is None):
        raise ValueError("give either a file or --camera")
    if as_json and as_csv:
        raise ValueError("give --json or --csv, not both")
    if as_csv and file in (None, Path("-")):
        raise ValueError("--csv is for a file; a live count prints JSON lines")
    if format and file in (None, Path("-")):
        raise ValueError("--format is for files; a live stream has a frame a line, as JSON")
    if overlay:
        check_overlay_flag([file] if file else [], overlay)

    from astm_fast.data.loading.sources import layout_file_near
    from astm_fast.repetitions import Repetition, RepetitionCounter, find_repetitions
    from astm_fast.repetitions.labels import open_run
    from astm_fast.video import Camera, PoseOptions, is_video, read_video, write_overlay

    import_models(imports)
    recognizer = open_run(run)
    trained_with = recognizer.checkpoint.reading.get("estimator") if recognizer else None
    poses = PoseOptions(
        estimator=estimator, pose_model=pose_model, max_people=max_people, trained_with=trained_with
    )
    options: dict[str, Any] = {"run": recognizer, "layout": layout, "scored": scored, "fps": fps}
    if file is None:
        with Camera(str(camera), poses) as opened:
            counter = RepetitionCounter(**options | reading_of(opened))
            return print_events(counter, from_camera(counter, opened))
    if file == Path("-"):
        counter = RepetitionCounter(**options)
        return print_events(counter, from_standard_input(counter, fps))

    video = read_video(file, poses) if is_video(file) and not file.is_dir() else None
    if not video:
        options["layout"] = layout or layout_file_near(file.parent)
    found = find_repetitions(video or file, everyone=everyone, format=format, **options)
    rows = [{"file": str(file)} | asdict(repetition) for repetition in found]
    if as_json:
        print_json(rows)
    elif as_csv:
        print_csv(rows, ["file", *(field.name for field in fields(Repetition))])
    else:
        typer.echo("\n".join(_text(file, found, everyone)))
    if overlay and video:
        write_overlay(file, video, list(_running_counts(found, video)), overlay)
        typer.echo(f"Overlay: {overlay}", err=True)


def _by_person(found: Iterable["Repetition"]) -> list[list["Repetition"]]:
    people: dict[object, list[Repetition]] = {}
    for repetition in found:
        people.setdefault(repetition.person, []).append(repetition)
    return list(people.values())


def _text(file: Path, found: Sequence["Repetition"], everyone: bool) -> Iterator[str]:
    for theirs in _by_person(found) or [[]]:
        # A bystander may be person 0, so anyone else is named even if they are counted alone.
        named = theirs and (everyone or theirs[0].person)
        who = f", person {theirs[0].person_id or theirs[0].person}" if named else ""
        yield f"{file}{who}: {len(theirs)} repetition{'s' * (len(theirs) != 1)}"
        for one in theirs:
            label = f": {one.label}" if one.label else ""
            sure = f" {one.confidence:.1%}" if one.label not in (None, "unknown") else ""
            yield f"{one.count:4}  {span_text(asdict(one))}, moved {one.distance:.2f} body sizes{label}{sure}"


def _running_counts(found: Iterable["Repetition"], clip: "Clip") -> Iterator["Segment"]:
    """Above each person, the count and the label of the last repetition that they completed."""
    from astm_fast.inference import Segment

    for theirs in _by_person(found) or [[]]:
        edges = [0, *(one.end for one in theirs), clip.frame_number(clip.points.shape[1])]
        edges[-2] = min(edges[-2], edges[-1] - 1)  # the full count shows, even if the video ends with it
        texts = ["0", *(f"{one.count} {one.label or ''}".strip() for one in theirs)]
        person: Any = theirs[0].person if theirs else None
        for (start, end), text in zip(pairwise(edges), texts, strict=True):
            yield Segment(start, end, text, math.nan, person)
