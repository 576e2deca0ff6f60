"""`astm-fast inspect`."""

import json
from collections.abc import Iterator, Sequence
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
    reading_progress,
)
from astm_fast.cli.model_options import Imports, import_models
from astm_fast.cli.video_options import EstimatorOption, MaxPeopleOption, PoseModelOption

_SPLIT_BY = {"data": "as the data has it", "random": "drawn by class", "group": "drawn by group"}


def inspect(
    data: Annotated[Path, Argument(help="A data set, a store, or a single clip.")],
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
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every list in full.")] = False,
    estimator: EstimatorOption = None,
    pose_model: PoseModelOption = None,
    max_people: MaxPeopleOption = None,
    imports: Imports = None,
) -> None:
    """Show how data is read: its classes, lengths, people, layout, gaps and duplicates."""
    from astm_fast.data import load_clips
    from astm_fast.data.detect import Hints
    from astm_fast.data.loading.sources import is_one_clip, layout_file_near
    from astm_fast.data.summary import summarise, summarise_clip
    from astm_fast.video import PoseOptions, is_video, keypoint_file, keypoints_of

    import_models(imports)
    poses = PoseOptions(estimator=estimator, pose_model=pose_model, max_people=max_people)
    if is_video(data) and not data.is_dir():
        data = keypoint_file(data, poses)
    if is_one_clip(data, format) and not annotations:
        hints = Hints.of(
            layout or layout_file_near(data.parent), scored, None, None, {"part": joints}, fps, format
        )
        summary = summarise_clip(data, hints)
        typer.echo(json.dumps(summary, indent=2) if as_json else "\n".join(_clip_lines(summary)))
        return
    with keypoints_of(data, poses) as clips, reading_progress() as progress:
        store = load_clips(
            clips,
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
            progress=progress,
        )
    summary = summarise(store)
    typer.echo(json.dumps(summary, indent=2) if as_json else "\n".join(_lines(summary)))


def _lines(summary: dict[str, Any]) -> Iterator[str]:
    splits, frames, twins = summary["splits"], summary["frames"], summary["duplicates"]
    sizes = [f"{size:,} {name}" for name, size in splits.items()]
    if unused := max(summary["clips"] - sum(splits.values()), 0):
        sizes.append(f"{unused:,} in no split")
    noun = "recordings" if summary["recordings"] else "clips"
    actions = sum(sum(counts.values()) for counts in summary["classes"].values())
    content = f", with {actions:,} actions" if summary["recordings"] else ""
    split_by = _SPLIT_BY.get(summary["split_by"], f"protocol {summary['split_by']}")
    facts = {
        noun.title(): f"{summary['clips']:,}{content} in {len(summary['classes'])} classes",
        "Split": f"{', '.join(sizes)} ({split_by})",
        "Layout": _skeleton(summary),
        "Vertical": summary["up"] or "unknown",
        "Frames": f"{frames['min']:,} to {frames['max']:,}, median {frames['median']:,g}{_rate(summary)}",
        "People": ", ".join(f"{count} in {clips:,} {noun}" for count, clips in summary["people"].items()),
        "Missing": _missing(summary),
        "Duplicates": f"{sum(map(len, twins)) - len(twins):,} {noun} repeat another"
        + _some([" = ".join(names[:2]) for names in twins], 1),
        "Leaks": f"{len(summary['test_duplicates']):,} test {noun} are identical to a training {noun[:-1]}"
        + (f". {summary['split_caveat']}" if summary["split_caveat"] else ""),
        "Not clips": f"{len(summary['strays']):,} files{_some(summary['strays'])}",
    }
    yield from (f"{name:<12}{fact}" for name, fact in facts.items())
    yield from _reading_lines(summary)
    yield ""
    yield "".join(f"{name:>7}" for name in splits) + "  class"
    for name, counts in summary["classes"].items():
        yield "".join(f"{count:>7,}" for count in counts.values()) + f"  {name}"
    if summary["skipped"]:
        yield "\n  ".join(["\nLeft out:", *summary["skipped"]])


def _clip_lines(summary: dict[str, Any]) -> Iterator[str]:
    first, last = summary["frame_numbers"]
    labels = [f"{label} in {rows:,} rows" for label, rows in summary["row_labels"].items()]
    facts = {
        "Class": summary["label"] or (f"by row{_some(labels, 10)}" if labels else "none in the file"),
        "Layout": _skeleton(summary),
        "Vertical": summary["up"] or "unknown",
        "Frames": f"{summary['frames']:,}, numbered {first:,} to {last:,}{_rate(summary)}",
        "People": f"{summary['people']}{_some([f'id {person}' for person in summary['person_ids']], 10)}",
        "Missing": _missing(summary),
    }
    yield from (f"{name:<12}{fact}" for name, fact in facts.items())
    yield from _reading_lines(summary)
    if summary["layout_problem"]:
        yield f"\nIt needs a layout: {summary['layout_problem']}"


def _skeleton(summary: dict[str, Any]) -> str:
    confidence = " with a confidence" if summary["scored"] else ""
    return f"{summary['layout'] or 'unknown'}: {summary['joints']} joints in {summary['dims']}D{confidence}"


def _rate(summary: dict[str, Any]) -> str:
    return f"; {summary['fps']:.4g} a second" if summary["fps"] else ""


def _missing(summary: dict[str, Any]) -> str:
    by_joint = sorted(summary["missing_by_joint"].items(), key=lambda item: -item[1])
    worst = [f"{joint} {share:.0%}" for joint, share in by_joint if share >= 0.005]
    return (
        f"{summary['empty_frames']:.1%} of frames show nobody; "
        f"{summary['missing_joints']:.1%} of the others' joints{_some(worst)}"
    )


def _reading_lines(summary: dict[str, Any]) -> Iterator[str]:
    if summary["reading"]:
        yield "\nRead as:"
        yield from (f"  {name:<15}{text}" for name, text in summary["reading"].items())
    if summary["tree"]:
        yield "\nTree:"
        yield from (f"  {line}" for line in summary["tree"].splitlines())


def _some(items: Sequence[str], limit: int = 3) -> str:
    shown = [*items[:limit], "..."] if len(items) > limit else items
    return f" ({', '.join(shown)})" if shown else ""
