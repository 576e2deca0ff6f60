"""`astm-fast inspect`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from astm_fast.cli.data_options import (
    GroupOption,
    IgnoreOption,
    LayoutOption,
    ProtocolOption,
    ScoredOption,
    SkipBadOption,
    reading_progress,
)

_SPLIT_BY = {"data": "as the data has it", "random": "drawn by class", "group": "drawn by group"}


def inspect(
    data: Annotated[Path, Argument(help="A folder, a file or a store of labelled clips.")],
    layout: LayoutOption = None,
    protocol: ProtocolOption = None,
    group: GroupOption = None,
    ignore: IgnoreOption = None,
    scored: ScoredOption = None,
    skip_bad: SkipBadOption = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every list in full.")] = False,
) -> None:
    """Show a data set's classes, lengths, people, layout, gaps and duplicates."""
    from astm_fast.data import load_clips
    from astm_fast.data.summary import summarise

    with reading_progress() as progress:
        store = load_clips(
            data,
            layout=layout,
            protocol=protocol,
            group=group,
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
    by_joint = sorted(summary["missing_by_joint"].items(), key=lambda item: -item[1])
    worst = [f"{joint} {share:.0%}" for joint, share in by_joint if share >= 0.005]
    confidence = " with a confidence" if summary["scored"] else ""
    split_by = _SPLIT_BY.get(summary["split_by"], f"protocol {summary['split_by']}")
    facts = {
        "Clips": f"{summary['clips']:,} in {len(summary['classes'])} classes",
        "Split": f"{', '.join(sizes)} ({split_by})",
        "Layout": f"{summary['layout']}: {summary['joints']} joints in {summary['dims']}D{confidence}",
        "Vertical": summary["up"] or "unknown",
        "Frames": f"{frames['min']:,} to {frames['max']:,}, median {frames['median']:,g}",
        "People": ", ".join(f"{count} in {clips:,} clips" for count, clips in summary["people"].items()),
        "Missing": f"{summary['empty_frames']:.1%} of frames show nobody; "
        f"{summary['missing_joints']:.1%} of the others' joints{_some(worst)}",
        "Duplicates": f"{sum(map(len, twins)) - len(twins):,} clips repeat another"
        + _some([" = ".join(names[:2]) for names in twins], 1),
        "Leaks": f"{len(summary['test_duplicates']):,} test clips are identical to a training clip",
        "Not clips": f"{len(summary['strays']):,} files{_some(summary['strays'])}",
    }
    yield from (f"{name:<12}{fact}" for name, fact in facts.items())
    yield ""
    yield "".join(f"{name:>7}" for name in splits) + "  class"
    for name, counts in summary["classes"].items():
        yield "".join(f"{count:>7,}" for count in counts.values()) + f"  {name}"
    if summary["skipped"]:
        yield "\n  ".join(["\nLeft out:", *summary["skipped"]])


def _some(items: Sequence[str], limit: int = 3) -> str:
    shown = [*items[:limit], "..."] if len(items) > limit else items
    return f" ({', '.join(shown)})" if shown else ""
