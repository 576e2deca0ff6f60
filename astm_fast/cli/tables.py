"""A table of text as Markdown or LaTeX. Its first column holds names, and the others figures."""

import re
from collections.abc import Sequence

Table = Sequence[Sequence[str]]

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After a row's `\\`, these two would be taken for its options.
    "[": "{[}",
    "*": "{*}",
}
# An underscore within a word marks nothing up.
_MARKUP = re.compile(r"[\\`*|<>\[\]&~$]|(?<![^\W_])_|_(?![^\W_])")


def markdown(table: Table) -> str:
    header, *rows = _aligned([[_MARKUP.sub(r"\\\g<0>", cell) for cell in row] for row in table])
    rule = ["-" * len(header[0]), *("-" * (len(cell) - 1) + ":" for cell in header[1:])]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def latex(table: Table) -> str:
    """A `tabular` with the rules of the package booktabs."""
    escaped = [[cell.translate(str.maketrans(_LATEX)) for cell in row] for row in table]
    signed = [[name, *(re.sub(r"^-(?=\d)", "$-$", cell) for cell in figures)] for name, *figures in escaped]
    header, *rows = (" & ".join(row) + r" \\" for row in _aligned(signed))
    begin = rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}"
    return "\n".join([begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"])


def _aligned(table: Table) -> list[list[str]]:
    table = [[" ".join(cell.split()) for cell in row] for row in table]
    first, *widths = (max(3, *map(len, column)) for column in zip(*table, strict=True))
    return [[name.ljust(first), *map(str.rjust, figures, widths)] for name, *figures in table]
