"""Printing for every command: lines, tables, JSON, progress and errors. Users' text stays text."""

import json
import os
import sys
import time
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import zip_longest
from typing import TextIO

import click
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.table import Table
from rich.text import Text

from .._core.errors import printable
from .._core.progress import bar

OK, FAILED, WRONG_USAGE = 0, 1, 2

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
Line = list[tuple[str, str]]
"""Pieces of text, each with a Rich style such as "bold red", or "" for none."""

_LONGEST_VALUE = 72
_LONG_BYTES, _LONG_SECONDS = 16 << 20, 1.0


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def _escaped(text: str) -> str:
    """Escape control characters, and those that stdout's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def can_print(text: str) -> bool:
    return _escaped(text) == text


def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def _console() -> Console:
    """For stdout. It is wider than any line, so that a key is never wrapped or cut short."""
    styled = _is_terminal(sys.stdout) and not os.environ.get("NO_COLOR")
    return Console(color_system="standard" if styled else None, width=sys.maxsize, height=1)


def print_lines(lines: Iterable[Line]) -> None:
    """Print the text as it is: none of it is read as markup or as a terminal's escapes."""
    segments: list[Segment] = []
    for line in lines:
        while line and not line[-1][0].strip():  # a table's padding
            line = line[:-1]
        segments += [Segment(_escaped(text), Style.parse(style)) for text, style in line]
        segments.append(Segment.line())
    _console().print(Segments(segments), crop=False)


def table(rows: Iterable[Line], right: Container[int] = ()) -> list[Line]:
    """Align rows of cells in columns, and return a line for each. The columns in `right` align right."""
    cells = [[Text(_escaped(text), style) for text, style in row] for row in rows]
    grid = Table.grid(padding=(0, 2, 0, 0), pad_edge=True)
    for number, column in enumerate(zip_longest(*cells, fillvalue=Text())):
        # With the width given, Rich need not measure each cell, which is slow.
        width = max(cell.cell_len for cell in column)
        grid.add_column(justify="right" if number in right else "default", width=width, no_wrap=True)
    for row in cells:
        grid.add_row(*row)
    lines = _console().render_lines(grid, pad=False) if cells else []
    return [[(piece.text, str(piece.style or "")) for piece in line] for line in lines]


@contextmanager
def progress(label: str, *, wanted: bool = True) -> Iterator[Callable[[int, int], None] | None]:
    """Give a progress callback, or None off a terminal. The bar appears only for long work, and is erased."""
    if not wanted or not _is_terminal(sys.stderr):
        yield None
        return
    started = time.monotonic()
    updates: list[Callable[[int, int], None]] = []

    def report(done: int, total: int) -> None:
        if not updates and (total >= _LONG_BYTES or time.monotonic() - started > _LONG_SECONDS):
            updates.append(stack.enter_context(bar(label, transient=True)))
        for update in updates:
            update(done, total)

    with ExitStack() as stack:
        yield report


@contextmanager
def activity() -> Iterator[Callable[[str], None]]:
    """Give a function that names the current activity beside a spinner, which only a terminal shows."""
    if not sys.stderr.isatty():
        yield lambda doing: None
        return
    with Console(stderr=True).status("") as status:
        yield lambda doing: status.update(Text(printable(doing)))


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return (
            error.strerror
            if error.filename is None
            else f"{printable(str(error.filename))}: {error.strerror}"
        )
    return str(error) or type(error).__name__


def print_error(message: str, *, lines: bool = False) -> None:
    """Print to stderr. Line breaks are escaped as a user's text, unless `lines` says that they are ours."""
    shown = "\n".join(map(printable, message.split("\n") if lines else [message]))
    with suppress(OSError):
        sys.stdout.flush()  # so that stdout and stderr keep their order in one log
    print(f"gpuckpt: {shown}", file=sys.stderr)


def shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def number_text(number: float | None) -> str:
    if number is None:
        return "-"
    return str(number) if isinstance(number, int) else f"{number:.5g}"


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.{0 if unit == 'B' else 1}f} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"
