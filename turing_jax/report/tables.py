"""Tables as aligned columns, Markdown or LaTeX, and the figures that `compare` tabulates.

Users' text stays text in each.
"""

import re
from typing import NamedTuple

from turing_jax.runtime.process import printable

Table = list[list[str]]  # the first row is the header

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "<": "$<$",
    ">": "$>$",
}


class Measure(NamedTuple):
    key: str  # in metrics.json
    title: str
    higher_is_better: bool


# Papers differ in which side is the positive class, so each title says what is meant.
FIGURES = {
    "auroc": Measure("auroc", "AUROC", True),
    "fpr95": Measure(
        "ood_accepted_at_95_id_kept", "FPR95: OOD accepted when 95% of ID is kept", False
    ),
    "fpr95_id": Measure(
        "id_flagged_at_95_ood_caught", "FPR95: ID flagged when 95% of OOD is caught", False
    ),
    "aupr": Measure("average_precision_ood", "AUPR, with OOD as the positive class", True),
    "aupr_id": Measure("average_precision_id", "AUPR, with ID as the positive class", True),
    "aurc": Measure("aurc", "AURC: the area under risk against coverage", False),
}
# Each with whether higher is better.
OF_THE_MODEL = {"accuracy": True, "nll": False, "brier": False, "ece": False, "run time": False}


class Best(str):
    """A cell that is marked: with a star as text, and in bold elsewhere."""


def as_text(table: Table) -> str:
    rows = [[printable(cell) + "*" * isinstance(cell, Best) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_markdown(table: Table) -> str:
    def escape(cell: str) -> str:
        text = re.sub(r"[\\|<>*`\[\]&]", r"\\\g<0>", printable(cell))
        return f"**{text}**" if isinstance(cell, Best) else text

    header, *body = (f"| {' | '.join(map(escape, row))} |\n" for row in table)
    return "".join([header, "|" + "---|" * len(table[0]) + "\n", *body])


def as_latex(table: Table) -> str:
    """A tabular for the booktabs package."""

    def escape(cell: str) -> str:
        text = re.sub(r"[\\~^±<>&%$#_{}]", lambda m: _LATEX.get(m[0], "\\" + m[0]), printable(cell))
        return rf"\textbf{{{text}}}" if isinstance(cell, Best) else text

    header, *body = (" & ".join(map(escape, row)) + r" \\" for row in table)
    start = rf"\begin{{tabular}}{{{'l' * len(table[0])}}}"
    return "\n".join(
        [start, r"\toprule", header, r"\midrule", *body, r"\bottomrule", "\\end{tabular}\n"]
    )
