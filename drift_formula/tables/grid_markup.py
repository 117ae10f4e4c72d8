"""A table of models as HTML and as Markdown."""

import html
import re

from drift_formula.tables.grid import Grid, Line
from drift_formula.tables.typesetting import RULE, with_minus

# What opens markup within a line, in CommonMark or in the dialects of GitHub, pandoc and Jupyter.
_INLINE = re.compile(r"""[\\`*_\[\]{}|~^$@#"']|(?<=-)-|(?<=\.)\.""")
_OPENS_BLOCK = re.compile(r"^(\(?\w*)([-+.):=%])")


def _cell(tag: str, text: str, style: str, attribute: str = "") -> str:
    return f'<{tag}{attribute} style="padding:0.15em 0.6em;{style}">{html.escape(text)}</{tag}>'


def as_html(grid: Grid) -> str:
    """Styles are inline, so that they survive a notebook, a mail and a paste into Word."""
    span, under = 1 + grid.pvalues, f"border-bottom:{RULE}"
    alignments = ["text-align:center", "text-align:right"][:span] * len(grid.names)

    def row(line: Line, rule: str = "") -> str:
        style = f"text-align:left;font-weight:{'bold' if line.title else 'normal'};{rule}"
        label = _cell("th", line.label, style + "padding-left:1.8em" * line.detail, ' scope="row"')
        cells = (
            _cell("td", with_minus(text), f"white-space:nowrap;{rule}{alignment}")
            for text, alignment in zip(grid.texts(line.cells), alignments, strict=True)
        )
        return f"<tr>{label}{''.join(cells)}</tr>"

    names = (_cell("th", n, "text-align:center", f' colspan="{span}"') for n in grid.names)
    headers = (
        _cell("th", text, f"{alignment};{under}", ' scope="col"')
        for text, alignment in zip(grid.texts(grid.headers), alignments, strict=True)
    )
    caption = "caption-side:top;text-align:left;font-weight:bold;color:inherit;padding:0.3em 0"
    small = "margin:0.2em 0;font-size:90%;max-width:60em"
    # A narrow window scrolls before it squeezes the labels to a word a line.
    corner = f"min-width:{min(max(len(line.label) for line in grid.lines), 24)}ch;{under}"
    parts = [
        # The classes keep a notebook's MathJax from reading the text between two dollar signs.
        '<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">',
        '<table style="border-collapse:collapse;table-layout:auto;margin:0 0 0.5em;'
        f'font-variant-numeric:tabular-nums;border-top:{RULE};border-bottom:{RULE}">',
        f'<caption style="{caption}">{html.escape(grid.caption)}</caption>' * bool(grid.caption),
        "<thead>",
        f"<tr><td></td>{''.join(names)}</tr>" * any(grid.names),
        f"<tr>{_cell('td', '', corner)}{''.join(headers)}</tr>",
        "</thead>\n<tbody>",
        *map(row, grid.body),
        *(row(line, f"border-top:{RULE};" * (not at)) for at, line in enumerate(grid.totals)),
        "</tbody>\n</table>",
        *(f'<p style="{small}">{html.escape(note)}</p>' for note in grid.notes),
        "</div>",
    ]
    return "\n".join(filter(None, parts))


def markdown(text: str) -> str:
    """Text that Markdown prints as it is."""
    return _INLINE.sub(r"\\\g<0>", html.escape(text, quote=False))


def as_markdown(grid: Grid) -> str:
    """A pipe table. That has one header row, so the models' names lead their headers."""
    header, span = grid.texts(grid.headers), 1 + grid.pvalues
    for model, name in enumerate(grid.names):
        header[span * model] = f"{name}: " * bool(name) + header[span * model]
    rows = [["", *map(markdown, header)]]
    for line in grid.lines:
        label = f"**{markdown(line.label)}**" if line.title else markdown(line.label)
        # A p-value's < is followed by a digit, so it opens no tag.
        rows.append(["&emsp;" * line.detail + label, *grid.texts(line.cells)])
    first, *widths = (max(3, *map(len, column)) for column in zip(*rows, strict=True))
    rules = [":-"[at % span] + "-" * (width - 2) + ":" for at, width in enumerate(widths)]
    rows.insert(1, [":" + "-" * (first - 1), *rules])
    table = "\n".join(f"| {' | '.join(map(str.ljust, row, [first, *widths]))} |" for row in rows)
    notes = (_OPENS_BLOCK.sub(r"\1\\\2", markdown(note)) for note in grid.notes)
    caption = f"**{markdown(grid.caption)}**" * bool(grid.caption)
    return "\n\n".join(filter(None, [caption, table, *notes])) + "\n"
