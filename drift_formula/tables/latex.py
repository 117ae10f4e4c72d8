"""A table as LaTeX.

LaTeX wraps the labels, in a ``p`` column, and breaks a long table across pages, as a ``longtable``.
It cannot split a table that is too wide, so that is decided here, by counting characters.
"""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from drift_formula.tables.layout import Row, Table, heads, split_estimate, with_minus_signs

ARTICLE_WIDTH = 345.0  # the text width of the article class at 10 points, in points
_CHARACTER_WIDTH = 0.5  # in ems: the width of a digit, and about the average in English text
_LINES_PER_PAGE = 39  # of small type, in the article class at 12 points
_HEADER_LINES = 5  # the height of a header with its rules
_LONG_WORD = 12  # characters: a longer word may not fit in the narrowest column


class _Style(NamedTuple):
    """One way of setting a table. Lengths are in ems.

    Attributes
    ----------
    size : str
        The command for the font size.
    line : float
        The text width of the article class, at whichever of 10, 11 and 12 points it is least.
    stacked : bool
        Whether confidence intervals go under their estimates, so that a model takes one column.
    gap : float
        The space that is set aside before each column.
    labels : float
        The least width to which the labels are wrapped.
    """

    size: str
    line: float
    stacked: bool
    gap: float
    labels: float


# In order of preference. The first that needs the fewest parts is used.
_STYLES = (
    _Style(r"\small", 35.5, False, 1.0, 10.0),
    _Style(r"\footnotesize", 38.8, False, 0.6, 7.0),
    _Style(r"\small", 35.5, True, 1.5, 10.0),
    _Style(r"\footnotesize", 38.8, True, 1.0, 6.5),
)

_SYMBOLS = {
    **{mark: "\\" + mark for mark in "&%$#_{}"},
    # Braces keep these from being read as an option of the line break before them.
    **{mark: "{" + mark + "}" for mark in "[]*"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "-": "-{}",
    "\N{LESS-THAN OR EQUAL TO}": r"$\le$",
    "\N{GREATER-THAN OR EQUAL TO}": r"$\ge$",
    "\N{MINUS SIGN}": "$-$",
    "\N{INFINITY}": r"$\infty$",
}
_COMBINING = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
_ACCENTS = dict(zip(_COMBINING, "`'^~=u.\"rHvc", strict=True))
# The characters that pdflatex can typeset from UTF-8 without any package.
_BUILT_IN = "ßæÆœŒøØłŁ°±²³µ§£€¥©®\u0131\u00d7\u2013\u2014\u2018\u2019\u201c\u201d"
_GREEK = {
    unicodedata.lookup(f"GREEK {case} LETTER {name.replace('mbda', 'mda')}"): f"$\\{spell(name)}$"
    for case, spell, names in (
        ("SMALL", str.lower, "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu"),
        ("SMALL", str.lower, "nu xi pi rho sigma tau upsilon phi chi psi omega"),
        ("CAPITAL", str.title, "gamma delta theta lambda xi pi sigma phi psi omega"),
    )
    for name in names.split()
}
# Where a long name may be broken: at punctuation, and between the words of camelCase.
_JOINTS = re.compile(r"(?<=[_:/(\],=])|(?<=[^U][+-])|(?<=\.)(?=\D)|(?<=[a-z])(?=[A-Z])|(?=\[)")


def _escape_character(character: str) -> str | None:
    """Return the LaTeX for a character, or None if pdflatex has no glyph for it."""
    if character in _SYMBOLS:
        return _SYMBOLS[character]
    if " " <= character <= "~" or character in _BUILT_IN:
        return character
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return _GREEK.get(character)


def _printable(text: str) -> str:
    """Return the text with its code point in place of each character that has no glyph."""
    characters = unicodedata.normalize("NFC", text)
    return "".join(c if _escape_character(c) else f"[U+{ord(c):04X}]" for c in characters)


def _escape(text: str) -> str:
    """Return LaTeX that prints the text literally."""
    return "".join(_escape_character(character) or "" for character in _printable(text))


def _escape_wrapping(text: str) -> str:
    """Return the same for text that may wrap. A long name can break without a hyphen."""

    def pieces(word: str) -> Iterable[str]:
        for piece in filter(None, _JOINTS.split(word)) if len(word) > _LONG_WORD else [word]:
            # LaTeX hyphenates ordinary words itself.
            ordinary = re.fullmatch(r"[A-Za-z][a-z]{,19}\W*", piece)
            yield from [piece] if ordinary or len(piece) <= _LONG_WORD else piece

    words = _printable(text).split()
    return " ".join(r"\allowbreak{}".join(map(_escape, pieces(word))) for word in words)


def _width(text: str) -> float:
    """Return roughly how many ems the text takes on one line."""
    return _CHARACTER_WIDTH * len(_printable(text))


def _line_count(text: str, width: float) -> int:
    """Return roughly how many lines the text takes when it wraps at this width."""
    # A ragged right margin leaves about a fifth of a narrow column empty.
    return 1 if _width(text) <= width else math.ceil(1.25 * _width(text) / width)


def _line(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


@dataclass(frozen=True)
class _Tabular:
    """A table, or the part of it that fits in a text width of ``line`` ems, in one style."""

    table: Table
    style: _Style
    line: float

    @property
    def stacked(self) -> bool:
        return self.style.stacked and bool(self.table.groups)

    @cached_property
    def widths(self) -> list[float]:
        """The width of each group of columns, including the gaps before them."""
        table = self.table
        rows = [table.headers] + [
            [cell + "0" * blanks for cell, blanks in zip(row.cells, padding, strict=True)]
            for row, padding in zip(table.rows, table.decimal_padding(), strict=True)
        ]
        widths = []
        for position, group in enumerate(zip(*map(table.grouped, rows), strict=True)):
            if table.columns[position * table.group_size].kind == "text":
                widths.append(self.line * 2 / 3)
                continue
            if self.stacked:
                pairs = [(*split_estimate(estimate), rest) for estimate, *rest in group]
                tops = ["  ".join([value, *rest]) for value, _, rest in pairs]
                columns: Iterable[Sequence[str]] = [tops + [interval for _, interval, _ in pairs]]
            else:
                columns = zip(*group, strict=True)
            widths.append(sum(self.style.gap + max(map(_width, cells)) for cells in columns))
        return widths

    @cached_property
    def longest_label(self) -> float:
        return max(_width(row.label) + row.indented for row in self.table.rows)

    @property
    def label_width(self) -> float:
        """The width that the other columns leave for the labels."""
        return self.line - sum(self.widths)

    @cached_property
    def wraps(self) -> bool:
        """Whether the labels may need more than their width. A capital is up to twice as wide."""
        return 2 * self.longest_label > self.label_width

    def parts(self) -> list["_Tabular"]:
        """Return the parts that follow one another, or none if one group alone is too wide."""
        available = self.line - min(self.longest_label, self.style.labels)
        if max(self.widths, default=0) > available:
            return []
        tables = self.table.split(self.widths, available) if self.widths else [self.table]
        return [replace(self, table=table) for table in tables]

    def height(self) -> int:
        """Return roughly the number of lines, with the header."""
        total = _HEADER_LINES
        for row in self.table.rows:
            has_interval = self.stacked and any(split_estimate(cell)[1] for cell in row.cells)
            total += max(_line_count(row.label, self.label_width), 2 if has_interval else 1)
        return total

    def column_types(self) -> str:
        """Return the column specification. The columns are spread over the whole text width."""
        types = [rf"p{{\dimexpr\linewidth-{sum(self.widths):.1f}em}}" if self.wraps else "l"]
        for columns, width in zip(self._column_groups(), self.widths, strict=True):
            if self.stacked or columns == ["text"]:
                types.append(f"p{{{width - self.style.gap:.1f}em}}")
            else:
                types += ["c" if kind == "estimate" else "r" for kind in columns]
        return rf"@{{\extracolsep{{\fill}}}}{''.join(types)}@{{}}"

    def _column_groups(self) -> list[list[str]]:
        kinds = [column.kind for column in self.table.columns]
        return [list(group) for group in self.table.grouped(kinds)]

    @property
    def _span(self) -> int:
        """The number of LaTeX columns in a group."""
        return 1 if self.stacked else self.table.group_size

    def title(self, text: str) -> str:
        """Return a row that holds an unnumbered title."""
        box = rf"\parbox[b]{{\linewidth}}{{\raggedright\bfseries {_escape_wrapping(text)}}}"
        # It is given no width, so that it does not stretch a column.
        return _line([rf"\multicolumn{{1}}{{@{{}}l}}{{\makebox[0pt][l]{{{box}}}}}"])

    def header(self) -> list[str]:
        table, lines = self.table, [r"\toprule"]
        if any(table.groups):
            headings, rules = [""], []
            for position, (name, width) in enumerate(zip(table.groups, self.widths, strict=True)):
                column, trim = ("c@{}", "l") if position == len(table.groups) - 1 else ("c", "lr")
                text = _heading(name, width - self.style.gap)
                headings.append(rf"\multicolumn{{{self._span}}}{{{column}}}{{{text}}}")
                first = 2 + position * self._span
                rules.append(rf"\cmidrule({trim}){{{first}-{first + self._span - 1}}}")
            lines += [_line(headings), " ".join(rules)]
        if any(table.headers):
            lines += [_line(["", *self._cells(table.headers, [0] * len(table.columns))])]
            lines += [r"\midrule"]
        return lines

    def rows(self, breakable: bool) -> list[str]:
        """Return the rows. If pages may break, none ends after a heading or within the footer."""
        table, lines = self.table, []
        padding, last = table.decimal_padding(), len(table.rows) - 1
        following = [heads(row, below) for row, below in pairwise(table.rows)]
        for position, row in enumerate(table.rows):
            if position and position == len(table.body):
                lines.append(r"\midrule")
            elif position and row.section:
                lines.append(r"\addlinespace")
            line = _line([self._label(row), *self._cells(row.cells, padding[position])])
            joined = position < last and (following[position] or position >= len(table.body))
            lines.append(line + "*" if breakable and joined else line)
        return lines

    def _label(self, row: Row) -> str:
        text = _escape_wrapping(row.label) if self.wraps else _escape(row.label)
        text = rf"\textbf{{{text}}}" if row.section else text
        if not self.wraps:
            return rf"\quad {text}" if row.indented else text
        indent = r"\leftskip=1em" if row.indented else ""
        # LaTeX hyphenates the first word of a paragraph only after a space.
        return rf"\raggedright{indent}\hangindent=0.5em\hspace{{0pt}}{text}"

    def _cells(self, cells: Sequence[str], padding: Sequence[int]) -> list[str]:
        texts = []
        for column, cell, blanks in zip(self.table.columns, cells, padding, strict=True):
            if column.kind == "text":
                # In the last column, \raggedright would redefine the \\ that ends the row.
                texts.append(rf"\rightskip=0pt plus 1fil\relax {_escape_wrapping(cell)}")
                continue
            text = _escape(with_minus_signs(cell, column))
            texts.append(text + rf"\phantom{{{'0' * blanks}}}" if blanks else text)
        return [_stacked(*group) for group in self.table.grouped(texts)] if self.stacked else texts


def _heading(name: str, width: float) -> str:
    """Return a model's heading. A long one wraps at this width, without widening any column."""
    if 2 * _width(name) <= width:
        return _escape(name)
    text = rf"\centering\strut {_escape_wrapping(name)}"
    return rf"\makebox[0pt]{{\parbox[b]{{{width:.1f}em}}{{{text}}}}}"


def _stacked(estimate: str, pvalue: str = "") -> str:
    """Return one cell with the value and p-value on its first line, and the interval below."""
    value, interval = split_estimate(estimate)
    top = rf"{value}\hspace*{{\fill}}{pvalue}\hspace*{{0.7em}}" if pvalue else value
    return rf"{top}\newline {interval}" if interval else top


def _fit(table: Table, width: float) -> list[_Tabular]:
    """Return the parts of a table, in the first style that needs the fewest, if any fits."""
    splits = [
        _Tabular(table, style, style.line * width / ARTICLE_WIDTH).parts() for style in _STYLES
    ]
    return min(filter(None, splits), key=len, default=[])


def _setup(part: _Tabular) -> str:
    # The gaps start narrow and stretch, which leaves room for an underestimated width.
    return rf"{part.style.size}\setlength{{\tabcolsep}}{{{part.style.gap / 4:g}em}}"


def _tabular(part: _Tabular, title: Sequence[str]) -> list[str]:
    opening = rf"\begin{{tabular*}}{{\linewidth}}{{{part.column_types()}}}"
    return [opening, *title, *part.header(), *part.rows(False), r"\bottomrule", r"\end{tabular*}"]


def _longtables(
    parts: Sequence[_Tabular], titles: Sequence[Sequence[str]], numbered: bool
) -> list[str]:
    """Return a ``longtable`` for each part, under its title. The first may be ``numbered``."""
    lines = [r"% Needs \usepackage{booktabs,longtable}", r"\begingroup", _setup(parts[0])]
    lines.append(r"\setlength{\LTleft}{0pt}\setlength{\LTright}{0pt}\setlength{\LTpost}{1ex}")
    lines.append(r"\setlength{\LTcapwidth}{\linewidth}")
    for part, title in zip(parts, titles, strict=True):
        lines.append(rf"\begin{{longtable}}{{{part.column_types()}}}")
        if title:
            lines += [*title, *part.header(), r"\endfirsthead"]
        lines += [*part.header(), r"\endhead", r"\bottomrule", r"\endfoot"]
        lines += [*part.rows(True), r"\end{longtable}"]
        # Every longtable takes a number, whether or not it has a caption.
        if not (numbered and part is parts[0]):
            lines.append(r"\addtocounter{table}{-1}")
    return [*lines, r"\endgroup"]


def latex_notes(notes: Iterable[str]) -> list[str]:
    """Return a paragraph in small type for each note."""
    return [rf"{{\noindent\footnotesize\raggedright {_escape_wrapping(n)}\par}}" for n in notes]


def latex_in_text(table: Table, center: bool = True) -> str:
    """Return a table that stays where it is in the text, under an unnumbered title.

    It is a ``longtable`` if it may not fit on a page. Without ``center``, it is always a bare
    ``tabular*``, for the caller to place.
    """
    parts = _fit(table, ARTICLE_WIDTH) or [_Tabular(table, _STYLES[-1], _STYLES[-1].line)]
    titles = [
        [part.title(table.caption if part is parts[0] else f"{table.caption} (continued)")]
        if table.caption
        else []
        for part in parts
    ]
    if center and max(part.height() for part in parts) > _LINES_PER_PAGE:
        return "\n".join(_longtables(parts, titles, numbered=False))
    blocks = []
    for part, title in zip(parts, titles, strict=True):
        opening, closing = (r"\begin{center}", r"\end{center}") if center else (r"\noindent{", "}")
        blocks.append("\n".join([opening + _setup(part), *_tabular(part, title)]) + closing)
    return "\n\n".join(blocks)


def latex_float(table: Table, notes: Sequence[str], label: str | None, width: float) -> str:
    """Return a ``table`` float with its notes, or a ``longtable`` if it may not fit on a page."""
    if not (parts := _fit(table, width)):
        raise ValueError(
            f"The table does not fit in width={width:g}, even with one model at a time. The width "
            f"is in points, and that of an ordinary page is about {ARTICLE_WIDTH:g}."
        )
    caption = rf"\caption{{{_escape_wrapping(table.caption)}}}" if table.caption or label else ""
    caption += rf"\label{{{label}}}" if label else ""
    prose = sum(_line_count(text, parts[0].line) for text in (table.caption, *notes))
    if prose + sum(part.height() for part in parts) > _LINES_PER_PAGE:
        titles = [[_line([caption])] if caption and part is parts[0] else [] for part in parts]
        lines = [*_longtables(parts, titles, bool(caption)), *latex_notes(notes), r"\bigskip"]
    else:
        lines = [r"% Needs \usepackage{booktabs}", r"\begin{table}[htbp]", r"\centering"]
        lines += [caption, r"\smallskip", _setup(parts[0])] if caption else [_setup(parts[0])]
        for part in parts:
            lines += [*_tabular(part, []), r"\par\medskip"]
        lines += [*latex_notes(notes), r"\end{table}"]
    return "\n".join(lines) + "\n"
