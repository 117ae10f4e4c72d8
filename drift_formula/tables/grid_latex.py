"""A table of models as LaTeX that fits the page.

Labels wrap. If the line is still too short, the limits move under the estimates, then the type
shrinks by one size, and then the models are split between tables that follow one another.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from drift_formula.tables.grid import Cell, Grid, Line
from drift_formula.tables.latex import LINE, PAGE, ems, even_runs, latex, line_count, paragraph
from drift_formula.tables.typesetting import with_minus

ARTICLE_WIDTH = 345.0
# In order of choice: the type size, whether limits go under estimates, the ems between columns,
# and the fewest ems that labels are wrapped to.
_STYLES = (
    ("small", False, 1.0, 10.0),
    ("footnotesize", False, 1.0, 10.0),
    ("small", True, 1.8, 10.0),
    ("footnotesize", True, 1.8, 9.0),
    ("footnotesize", True, 1.0, 7.0),
)
# The lines that a header and its rules take.
_HEAD = 5


def _number(text: str) -> str:
    text = with_minus(text)
    return latex(text).replace(r"\textless{}", "$<$").replace(r"\textgreater{}", "$>$")


def _ems(number: str) -> float:
    return ems(number.replace("-", "\N{MINUS SIGN}"))


@dataclass(frozen=True)
class _Layout:
    """``line`` is in ems of ``size``. A ``stacked`` model has one column, of two lines a row."""

    grid: Grid
    line: float
    size: str
    stacked: bool
    gap: float
    least: float

    @property
    def span(self) -> int:
        return 1 if self.stacked else 1 + self.grid.pvalues

    @cached_property
    def labels(self) -> float:
        return max(ems(line.label, line.title) + line.detail for line in self.grid.lines)

    @cached_property
    def widths(self) -> list[float]:
        """Of each model's cells, with the gap before them."""
        found = []
        for model in range(len(self.grid.names)):
            cells = self.grid.column(model)
            if self.stacked:
                tops = (_ems(c.value) + (_ems(c.pvalue) + 0.5) * bool(c.pvalue) for c in cells)
                found.append(self.gap + 0.1 + max(*tops, *(_ems(cell.limits) for cell in cells)))
            else:
                columns = zip(*(self.grid.texts([cell]) for cell in cells), strict=True)
                found.append(sum(self.gap + max(map(_ems, column)) for column in columns))
        return found

    @property
    def room(self) -> float:
        """What the models leave for the labels."""
        return self.line - sum(self.widths)

    def runs(self) -> list[slice]:
        """The models that go in each table. There are none if one is too wide even alone."""
        most = self.line - min(self.labels, self.least)
        return even_runs(self.widths, most) if max(self.widths) <= most else []

    def height(self) -> int:
        return sum(
            max(
                line_count(line.label, self.room - line.detail - 0.5),
                1 + (self.stacked and any(cell.limits for cell in line.cells)),
            )
            for line in self.grid.lines
        )

    def columns(self) -> str:
        """They are spread over the line, so that the notes lie under the table."""
        wrapped = rf"p{{\dimexpr\linewidth-{sum(self.widths) + 0.1:.1f}em}}"
        first = wrapped if self.labels > self.room else "l"
        models = (
            f"p{{{w - self.gap:.2f}em}}" if self.stacked else "cr"[: self.span] for w in self.widths
        )
        return rf"@{{\extracolsep{{\fill}}}}{first}{''.join(models)}@{{}}"

    def cells(self, cells: tuple[Cell, ...]) -> list[str]:
        if not self.stacked:
            return [_number(text) for text in self.grid.texts(cells)]
        return [
            _number(cell.value)
            + rf"\hspace*{{\fill}}{_number(cell.pvalue)}" * bool(cell.pvalue)
            + rf"\newline {_number(cell.limits)}" * bool(cell.limits)
            for cell in cells
        ]

    def head(self) -> list[str]:
        names, rules = [], []
        for at, (name, width) in enumerate(zip(self.grid.names, self.widths, strict=True)):
            room, last = width - self.gap, at == len(self.widths) - 1
            text = latex(name, room)
            if ems(name) > room:
                text = rf"\parbox[b]{{{room:.2f}em}}{{\centering\strut {text}}}"
            names.append(rf"\multicolumn{{{self.span}}}{{c{'@{}' * last}}}{{{text}}}")
            start = 2 + at * self.span
            rules.append(rf"\cmidrule(l{'r' * (not last)}){{{start}-{start + self.span - 1}}}")
        above = [_row(["", *names]), " ".join(rules)] * any(self.grid.names)
        return [r"\toprule", *above, _row(["", *self.cells(self.grid.headers)]), r"\midrule"]

    def row(self, line: Line, joined: bool) -> str:
        """A row that is ``joined`` to the next stays on its page."""
        label = r"\quad " * line.detail + latex(line.label, bold=line.title)
        if self.labels > self.room:
            label = paragraph(line.label, self.room, line.title, int(line.detail))
        row = _row([label, *self.cells(line.cells)]) + "*" * joined
        return "\\addlinespace\n" * (line.title and line is not self.grid.body[0]) + row

    def rows(self, breaks: bool) -> list[str]:
        body, totals = self.grid.body, self.grid.totals
        rows = [
            self.row(line, breaks and (line.title or after.detail > line.detail))
            for line, after in zip(body, self.grid.lines[1:], strict=False)
        ]
        rows += [r"\midrule"] * bool(body)
        return rows + [self.row(line, breaks and line is not totals[-1]) for line in totals]


def _row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def as_latex(grid: Grid, label: str | None, width: float) -> str:
    """A ``table`` float, or ``longtable``s where that would be taller than a page."""
    layouts = (_Layout(grid, LINE[style[0]] * width / ARTICLE_WIDTH, *style) for style in _STYLES)
    whole = min(layouts, key=lambda layout: len(layout.runs()) or math.inf)
    parts = [replace(whole, grid=grid.of_models(run)) for run in whole.runs()]
    if not parts:
        raise ValueError(
            f"Not even one model fits beside the labels in width={width:g}, which is in points: "
            f"a page's line has about {ARTICLE_WIDTH:g}."
        )
    style = rf"\{whole.size}\setlength{{\tabcolsep}}{{{whole.gap / 2}em}}"
    half, mark = whole.line / 2, rf"\label{{{label}}}" * bool(label)
    caption = rf"\caption{{{latex(grid.caption, half)}}}{mark}" * bool(grid.caption or label)
    notes = [rf"{{\footnotesize\raggedright {latex(note, half)}\par}}" for note in grid.notes]
    prose = sum(line_count(text, whole.line) for text in (grid.caption, *grid.notes))
    if prose + sum(part.height() + _HEAD for part in parts) - _HEAD <= PAGE:
        lines = [r"% Needs \usepackage{booktabs}", r"\begin{table}[htbp]", r"\centering", caption]
        lines += [r"\smallskip" * bool(caption), style]
        for part in parts:
            lines += [rf"\begin{{tabular*}}{{\linewidth}}{{{part.columns()}}}", *part.head()]
            lines += [*part.rows(False), r"\bottomrule", r"\end{tabular*}\par\medskip"]
        lines += [*notes, r"\end{table}"]
    else:
        lines = [r"% Needs \usepackage{booktabs,longtable}", r"\begingroup", style]
        lines += [r"\setlength{\LTleft}{0pt}\setlength{\LTright}{0pt}\setlength{\LTpost}{1ex}"]
        lines += [r"\setlength{\LTcapwidth}{\linewidth}"]
        for part in parts:
            titled = bool(caption) and part is parts[0]
            lines += [rf"\begin{{longtable}}{{{part.columns()}}}"]
            lines += [caption + r" \\", *part.head(), r"\endfirsthead"] * titled
            lines += [*part.head(), r"\endhead", r"\bottomrule", r"\endfoot"]
            lines += [*part.rows(True), r"\end{longtable}"]
            # Every longtable counts itself, whether or not it has a caption.
            lines += [r"\addtocounter{table}{-1}"] * (not titled)
        lines += [r"\endgroup", *notes, r"\bigskip"]
    return "\n".join(filter(None, lines)) + "\n"
