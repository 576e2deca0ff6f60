"""The CPU comparison's CSV files as Markdown tables and a chart."""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.contenders import OURS
from benchmarks.results import RESULTS, read_rows
from benchmarks.runtimes import ON_OUR_GRAPH

Rows = dict[str, dict[str, str]]  # of one case, by contender

MANUAL = RESULTS.parents[1] / "docs" / "performance.md"
MARK = "<!-- written by benchmarks.cpu_comparison -->"
HEADINGS = {
    "inference": "Inference, ms a clip",
    "training": "Training step, ms a clip",
    "memory": "Peak training memory, MB",
    "threads": "Threads, ms a clip",
    "agcn": "AGCN and MB-AGCN, ms a clip",
    "features": "High-order features, ms a clip",
    "ops": "Each op alone, ms a body",
    "wide": "Untuned shapes, ms a clip",
}
# These have an inference and a training case for each shape and batch, which share a line.
PAIRED = ("agcn", "ops", "wide")
OUR_COLOUR, OUR_GRAPH_COLOUR, PEER_COLOUR = "#0072b2", "#9ecae1", "#a0a0a0"


def cases_in(path: Path) -> dict[tuple[str, str], Rows]:
    groups = itertools.groupby(read_rows(path), lambda row: (row["shape"], row["case"]))
    return {key: {row["contender"]: row for row in rows} for key, rows in groups}


def figures(rows: Rows) -> dict[str, float]:
    return {name: float(row["ms"] or row["peak_mb"]) for name, row in rows.items() if row["status"] == "ok"}


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def headline(rows: Rows) -> str:
    """Our contender that a gain is about: the frozen model, in a case that has one."""
    return "ours-frozen" if "ours-frozen" in rows else "ours"


def summary(section: str, rows: Rows) -> dict[str, str]:
    """How we do against the best peer that runs the baseline, and against the machine."""
    values = figures(rows)
    if section == "threads":
        times = list(values.values())
        return {"gain": f"{times[0] / times[-1]:.2f}x"}
    peers = [value for name, value in values.items() if name not in OURS and not name.endswith(ON_OUR_GRAPH)]
    name = headline(rows)
    if name not in values:
        return {}
    cells, ours = {"gain": f"{min(peers) / values[name]:.2f}x"}, rows[name]
    if name != "ours" and "ours" in values:
        cells["gain, plain"] = f"{min(peers) / values['ours']:.2f}x"
    if ours["gflops"]:
        cells["share of FMA peak"] = f"{float(ours['gflops']) / float(ours['fma_peak']):.0%}"
    return cells


def markdown(lines: list[dict[str, str]]) -> Iterator[str]:
    columns = list(dict.fromkeys(column for line in lines for column in line))
    table: Iterable[list[str]] = ([line.get(column, "") for column in columns] for line in lines)
    for cells in (columns, ["---"] * len(columns), *table):
        yield f"| {' | '.join(cells)} |"


def paired_lines(cases: dict[tuple[str, str], Rows]) -> list[dict[str, str]]:
    lines: dict[tuple[str, str], dict[str, str]] = {}
    for (shape, case), rows in cases.items():
        step, batch = case.split("-")
        line = lines.setdefault((shape, batch), {"shape": shape, "batch": batch})
        peer, values = next(name for name in rows if name not in OURS), figures(rows)
        cells = summary("", rows)
        line[step] = number(values[headline(rows)]) if headline(rows) in values else "failed"
        line[f"{step}, gain on {peer}"] = cells.get("gain", "")
        if "gain, plain" in cells:
            line["the same, plain"] = cells["gain, plain"]
    return list(lines.values())


def full_lines(section: str, cases: dict[tuple[str, str], Rows], one_shape: bool) -> list[dict[str, str]]:
    lines = []
    for (shape, case), rows in cases.items():
        values = figures(rows)
        cells = {name: number(values[name]) if name in values else "failed" for name in rows}
        lines.append(
            ({} if one_shape else {"shape": shape}) | {"case": case} | cells | summary(section, rows)
        )
    return lines


def section_text(section: str, cases: dict[tuple[str, str], Rows]) -> str:
    one_shape = len({shape for shape, _ in cases}) == 1
    lines = paired_lines(cases) if section in PAIRED else full_lines(section, cases, one_shape)
    every = [row for rows in cases.values() for row in rows.values()]
    notes = [every[0]["shape"]] * one_shape
    notes += [every[0]["device"], f"threads: {max(int(row['threads']) for row in every)}"]
    notes += [f"FMA peak {row['fma_peak']} GFLOP/s" for row in every if row["fma_peak"]][:1]
    return "\n".join(
        [f"### {HEADINGS[section]}", "", *markdown(lines), "", "; ".join([*notes, every[0]["versions"]])]
    )


def chart(cases: dict[tuple[str, str], Rows]) -> Figure:
    """A panel of bars for each case."""
    lines = (len(cases) + 1) // 2
    figure = Figure((10, 2.5 * lines), layout="constrained")
    for i, ((_, case), rows) in enumerate(cases.items()):
        axes = figure.add_subplot(lines, 2, i + 1)
        values = dict(sorted(figures(rows).items(), key=lambda item: -item[1]))
        colours = [
            OUR_COLOUR if name in OURS else OUR_GRAPH_COLOUR if name.endswith(ON_OUR_GRAPH) else PEER_COLOUR
            for name in values
        ]
        bars = axes.barh(list(values), list(values.values()), color=colours)
        axes.bar_label(bars, [number(value) for value in values.values()], padding=3)
        step, batch, *ntu = case.split("-")
        people = "two people" if not ntu else "one person" if batch == "1" else "NTU's share of pairs"
        axes.set_title(
            f"{'Training' if step == 'train' else 'Inference'}, batch {batch}, {people}", loc="left"
        )
        axes.margins(x=0.12)
        axes.set_xticks([])
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"{next(iter(cases))[0]}: milliseconds a clip")
    return figure


def write_report(folder: Path) -> Path:
    """The project's own results go between the marks in its manual, and others into a page beside them."""
    sections = {name: cases for name in HEADINGS if (cases := cases_in(folder / f"{name}.csv"))}
    page = MANUAL if folder.resolve() == (RESULTS / "cpu").resolve() else folder / "README.md"
    parts = [section_text(name, cases) for name, cases in sections.items()]
    folder.mkdir(parents=True, exist_ok=True)
    if charted := sections.get("inference", {}) | sections.get("training", {}):
        chart(charted).savefig(folder / "chart.png", dpi=110)
        link = Path(os.path.relpath(folder / "chart.png", page.parent)).as_posix()
        parts.insert(0, f"![Milliseconds a clip, for each contender]({link})")
    before, _, after = page.read_text(encoding="utf-8").split(MARK) if page == MANUAL else ("", "", "\n")
    page.write_text(before + "\n\n".join([MARK, *parts, MARK]) + after, encoding="utf-8")
    return page
