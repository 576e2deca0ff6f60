"""The look that the figures share, and labels that stay plain text in any script."""

import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, RED, GREY = "#2166ac", "#d6604d", "#8a9199"
_BASE_FONT = "DejaVu Sans"
_LONGEST_LABEL = 30


def new_figure(width: float, height: float) -> Figure:
    """A figure that pyplot does not know of, so that it needs no display and no closing."""
    return Figure(figsize=(width, height), layout="constrained")


def tidy(axes: Axes, grid: str | None = None) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(color=GREY, labelsize=9)
    if grid:
        getattr(axes, f"{grid}axis").grid(color="#e4e7ea")
        axes.set_axisbelow(True)


def shorten(name: str) -> str:
    """One line of bounded length. The middle goes, since long names tend to differ at their ends."""
    name = " ".join("".join(" " if unicodedata.category(c) in ("Cc", "Cs") else c for c in name).split())
    width = len(name) + sum(unicodedata.east_asian_width(c) in "WF" for c in name)
    if width <= _LONGEST_LABEL:
        return name
    half = _LONGEST_LABEL * len(name) // width // 2
    return f"{name[:half]}…{name[1 - half :]}"


def plain_text(names: Iterable[str]) -> dict[str, Any]:
    """Text properties under which `names` show as typed: no mathematics, and fonts for their scripts."""
    beyond_ascii = frozenset(c for name in names for c in name if not c.isascii())
    return {"parse_math": False, "usetex": False, "fontfamily": [*_fonts_for(beyond_ascii), "sans-serif"]}


def font_file(text: str) -> str:
    """For a picture, whose lines take one font each: one that has the script of `text`."""
    family = _fonts_for(frozenset(c for c in text if not c.isascii()))[-1]
    return font_manager.findfont(font_manager.FontProperties(family=[family]))


@lru_cache(maxsize=16)
def _fonts_for(characters: frozenset[str]) -> tuple[str, ...]:
    """The base font, then installed fonts that have the characters which it lacks."""
    regular = [font for font in font_manager.fontManager.ttflist if font.style == "normal"]
    # Matplotlib's last-resort font claims every character and draws a placeholder.
    usable = [font for font in regular if font.weight == 400 and not font.name.startswith("Last Resort")]
    families, wanted = [_BASE_FONT], set(map(ord, characters))
    for font in sorted(
        usable, key=lambda font: (font.name != _BASE_FONT, "Sans" not in font.name, font.name)
    ):
        if not wanted:
            break
        found = set(filter(font_manager.get_font(font.fname).get_char_index, wanted))
        if found and font.name not in families:
            families.append(font.name)
        wanted -= found
    return tuple(families)
