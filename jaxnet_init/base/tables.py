"""Tables as aligned text and as HTML. Users' names stay text in both."""

import html
import itertools
import unicodedata
from collections.abc import Collection, Sequence
from typing import NamedTuple

_MOST_ROWS, _AT_EACH_END, _AROUND_A_MARK = 48, 12, 3
_MOST_UNFOLDED = 1000

# Colours are inherited or translucent, so that they suit a light theme and a dark one.
_CELL = "padding:2px 10px;white-space:nowrap;border:0;text-align:"
_RULE = "border-bottom:1px solid rgba(128,128,128,.6)"
_MARK = "background:rgba(230,80,50,.25)"


class Table(NamedTuple):
    """Rows of strings. The first `names` columns are set left, and `marked` rows stand out."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    names: int
    marked: Collection[int] = ()

    def text(self, *, fold: bool = True) -> str:
        shown = self._shown(fold)
        cells = {i: [printable(cell) for cell in self.rows[i]] for i in shown if isinstance(i, int)}
        widths = [
            max(map(_width, column)) for column in zip(self.headers, *cells.values(), strict=True)
        ]

        def line(row: Sequence[str], is_marked: bool = False) -> str:
            gaps = (" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True))
            pairs = enumerate(zip(row, gaps, strict=True))
            padded = (cell + gap if i < self.names else gap + cell for i, (cell, gap) in pairs)
            return "  ".join(padded).rstrip() + "  <--" * is_marked

        body = (i if isinstance(i, str) else line(cells[i], i in self.marked) for i in shown)
        return "\n".join([line(self.headers), line(["-" * width for width in widths]), *body])

    def html(self) -> str:
        folded = self._html(fold=True)
        if not _MOST_ROWS < len(self.rows) <= _MOST_UNFOLDED:
            return folded
        return folded + details(f"All {len(self.rows):,} rows", self._html(fold=False))

    def _html(self, *, fold: bool) -> str:
        def line(row: Sequence[str], tag: str, style: str) -> str:
            sides = ("left" if i < self.names else "right" for i in range(len(row)))
            pairs = zip(sides, map(escape, row), strict=True)
            cells = (f'<{tag} style="{_CELL}{side}">{cell}</{tag}>' for side, cell in pairs)
            return f'<tr style="{style}">{"".join(cells)}</tr>'

        gap = f'<tr><td colspan="{len(self.headers)}" style="{_CELL}left;opacity:.7">'
        body = (
            f"{gap}{i}</td></tr>"
            if isinstance(i, str)
            else line(self.rows[i], "td", _MARK * (i in self.marked))
            for i in self._shown(fold)
        )
        return (
            '<table style="border-collapse:collapse;table-layout:auto;color:inherit;margin:6px 0;'
            f'font-variant-numeric:tabular-nums"><thead>{line(self.headers, "th", _RULE)}</thead>'
            f"<tbody>{''.join(body)}</tbody></table>"
        )

    def _shown(self, fold: bool) -> list[int | str]:
        """The numbers of the rows to show, and a note in place of each run of the others."""
        count = len(self.rows)

        def is_shown(i: int) -> bool:
            is_near = any(abs(i - mark) <= _AROUND_A_MARK for mark in self.marked)
            is_short = not fold or count <= _MOST_ROWS
            return is_short or is_near or not _AT_EACH_END <= i < count - _AT_EACH_END

        shown: list[int | str] = []
        for keep, group in itertools.groupby(range(count), is_shown):
            run = list(group)
            shown += run if keep or len(run) == 1 else [f"... {len(run):,} more rows"]
        return shown


def printable(text: str) -> str:
    """With newlines and terminal codes spelt out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def escape(text: str) -> str:
    return html.escape(printable(text))


def details(title: str, inside: str) -> str:
    return f'<details><summary style="cursor:pointer">{escape(title)}</summary>{inside}</details>'


def paragraph(text: str, *, heading: str = "") -> str:
    """A line of text, or with a heading a marked one."""
    if not heading:
        return f'<p style="margin:6px 0">{escape(text)}</p>'
    style = f"margin:6px 0;padding:6px 10px;max-width:52em;{_MARK}"
    return f'<p style="{style}"><b>{escape(heading)}:</b> {escape(text)}</p>'


def page(*parts: str) -> str:
    # The classes keep Jupyter from typesetting a name that holds dollar signs.
    classes = "tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}" style="overflow-x:auto">{"".join(parts)}</div>'


def _width(text: str) -> int:
    """In a terminal's columns."""
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(bool(unicodedata.combining(c)) for c in text)
