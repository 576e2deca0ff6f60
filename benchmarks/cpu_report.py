"""The CPU comparison's results as one table and one chart."""

import os
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.race import is_ours
from benchmarks.results import RESULTS, markdown, number, read_rows

Row = dict[str, str]

PEERS_FILE = "peers.csv"
MANUAL = RESULTS.parents[1] / "docs" / "results" / "speed.md"
MARK = "<!-- written by benchmarks.cpu_comparison -->"
MODELS = {
    "astmnet": "ASTM-Net",
    "ctrgcn": "CTR-GCN",
    "stgcnpp": "ST-GCN++",
    "agcn": "AGCN",
    "stgcn": "ST-GCN",
    "mb-agcn": "MB-AGCN",
}
CASES = {"infer-1": "Inference, batch 1", "infer-16": "Inference, batch 16", "train-16": "Training, batch 16"}
PEER_NAMES = {
    "eager": "PyTorch",
    "channels-last": "PyTorch",
    "compile": "torch.compile",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
}
# Each bar's label and colour.
BARS = (
    ("fastest peer in float32", "#c8c8c8"),
    ("astm_fast in float32", "#8ec3e6"),
    ("fastest peer in any precision", "#707070"),
    ("astm_fast in bfloat16", "#0072b2"),
)


class Match(NamedTuple):
    """The fastest peer, and ours with two people in every clip and at NTU's share. Any may be missing."""

    peer: Row | None
    ours: Row | None
    at_ntu_share: Row | None

    def gain(self, ours: Row | None) -> str:
        return f"{ms(self.peer) / ms(ours):.2f}x" if self.peer and ours else ""

    def cells(self) -> list[str]:
        peer = self.peer and self.peer["contender"].removesuffix("-bf16").removesuffix("-default")
        return [
            number(ms(self.ours)) if self.ours else "",
            f"{number(ms(self.peer))} {PEER_NAMES[peer]}" if self.peer and peer else "",
            f"**{self.gain(self.ours)}**" if self.gain(self.ours) else "",
            self.gain(self.at_ntu_share),
        ]

    def share_of_peak(self) -> str:
        return f"{float(self.ours['gflops']) / float(self.ours['peak_gflops']):.0%}" if self.ours else "-"


Parts = dict[tuple[str, str], list[Match]]  # by case and model: in float32, and then in any precision


def ms(row: Row) -> float:
    return float(row["ms"])


def match(rows: Sequence[Row], precision: str) -> Match:
    """In any precision, the peers in float32 take part too."""
    timed = [row for row in rows if row["ms"]]
    peers = [row for row in timed if not is_ours(row["contender"]) and precision in ("any", row["precision"])]
    ours = {row["case"]: row for row in timed if is_ours(row["contender"]) and row["precision"] == precision}
    case = rows[0]["part"]
    return Match(min(peers, key=ms, default=None), ours.get(case), ours.get(f"{case}-ntu"))


def parts_of(rows: Sequence[Row]) -> Parts:
    """Only float32 is compared if the processor did not run ours in bfloat16."""
    in_bfloat16 = any(row["ms"] and is_ours(row["contender"]) and row["precision"] == "any" for row in rows)
    precisions = ("float32", "any") if in_bfloat16 else ("float32",)
    parts = {}
    for case in CASES:
        for model in MODELS:
            if own := [row for row in rows if (row["part"], row["model"]) == (case, model)]:
                parts[case, model] = [match(own, precision) for precision in precisions]
    return parts


def table(parts: Parts) -> Iterator[str]:
    gains = ["gain", "gain on NTU's mix"]
    halves = [
        ["ours, float32", "fastest peer, float32", *gains],
        ["ours, bfloat16", "fastest peer, any precision", *gains],
    ]
    columns = ["ms a clip", *chain(*halves[: max(map(len, parts.values()))]), "share of the peak"]
    lines, last_case = [], None
    for (case, model), matches in parts.items():
        if case != last_case:
            lines.append([f"**{CASES[case]}**", *[""] * (len(columns) - 1)])
        shares = ", ".join(found.share_of_peak() for found in matches)
        lines.append([MODELS[model], *chain(*(found.cells() for found in matches)), shares])
        last_case = case
    return markdown(columns, lines)


def notes(rows: Sequence[Row]) -> Iterator[str]:
    """The machine, and whatever a figure leaves out."""
    for device, threads, versions in dict.fromkeys((r["device"], r["threads"], r["versions"]) for r in rows):
        yield f"{device}; {threads} threads; {versions}."
    for precision, name in (("float32", "float32"), ("any", "bfloat16")):
        if peaks := [
            float(r["peak_gflops"]) for r in rows if r["peak_gflops"] and r["precision"] == precision
        ]:
            yield f"The multipliers' peak in {name} was {max(peaks):,.0f} GFLOP/s."
    untimed: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        if row["status"] != "ok":
            where = f"{MODELS[row['model']]} `{row['case']}`"
            untimed.setdefault((row["contender"], row["status"]), []).append(where)
    for (contender, status), places in untimed.items():
        yield f"Not timed: `{contender}` on {', '.join(places)} ({status})."


def draw_case(axes: Axes, parts: Parts, case: str) -> None:
    for place, model in enumerate(MODELS):
        matches = parts.get((case, model), [])
        for half, found in enumerate(matches):
            height = 0.4 / len(matches)
            for side, row in enumerate((found.peer, found.ours)):
                if row is None:
                    continue
                label, colour = BARS[2 * half + side]
                y = place + height * (2.2 * half + side + 0.5) - 0.42
                bar = axes.barh(y, ms(row), height, color=colour, label=label)
                gain = f"  ({found.gain(row)})" if side and found.peer else ""
                axes.bar_label(bar, [number(ms(row)) + gain], padding=3, fontsize=8)
    axes.set_title(CASES[case], loc="left")
    axes.set_yticks(range(len(MODELS)), list(MODELS.values()))
    axes.set_ylim(len(MODELS) - 0.5, -0.5)
    axes.margins(x=0.25)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def chart(parts: Parts) -> Figure:
    """A panel for each case, with a pair of bars for each model and precision."""
    cases = list(dict.fromkeys(case for case, _ in parts))
    figure = Figure((max(3.8 * len(cases), 7), 6.2), layout="constrained")
    panels = figure.subplots(1, len(cases), sharey=True, squeeze=False)[0]
    for axes, case in zip(panels, cases, strict=True):
        draw_case(axes, parts, case)
    bars, labels = panels[0].get_legend_handles_labels()
    legend = dict(zip(labels, bars, strict=True))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle("Milliseconds for a clip of two people (shorter is faster)")
    return figure


def page_for(folder: Path, name: str) -> Path:
    """The project's own results go into its manual, and others into a page of this name beside them."""
    return MANUAL if folder.resolve() == (RESULTS / "cpu").resolve() else folder / name


def write_report(folder: Path) -> Path:
    rows = read_rows(folder / PEERS_FILE)
    if not rows:
        raise SystemExit(f"{folder / PEERS_FILE} has no results to report")
    parts = parts_of(rows)
    page = page_for(folder, "peers.md")
    chart(parts).savefig(folder / "chart.png", dpi=110)
    link = Path(os.path.relpath(folder / "chart.png", page.parent)).as_posix()
    pieces = [
        f"![Each model against its fastest peer]({link})",
        "\n".join(table(parts)),
        "\n".join(notes(rows)),
    ]
    write_between(page, MARK, pieces)
    return page


def write_between(page: Path, mark: str, pieces: Sequence[str]) -> None:
    """The manual keeps what is outside its two marks. Any other page is replaced."""
    before, _, after = page.read_text(encoding="utf-8").split(mark) if page == MANUAL else ("", "", "\n")
    page.write_text(before + "\n\n".join([mark, *pieces, mark]) + after, encoding="utf-8")
