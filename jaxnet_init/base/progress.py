"""A progress bar for long loops, where someone is watching."""

import contextlib
import functools
import sys
import threading
from collections.abc import Collection, Iterator
from typing import TextIO

lazy import tqdm  # type: ignore[import-untyped]

# A loop that is over within this many seconds shows nothing.
QUIET_SECONDS = 1.0
_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}]"


def progress[Item](items: Collection[Item], title: str) -> Iterator[Item]:
    """The items, as in `for width in progress(widths, "coord_check")`.

    The bar shows in a terminal and in Jupyter, and is wiped when the loop ends in any way.
    """
    stream = _watched_stream()
    return iter(items) if stream is None else _with_bar(items, title, stream)


@contextlib.contextmanager
def waiting(title: str) -> Iterator[None]:
    """Show a title during one long step, such as a compilation."""
    for _ in progress([title], title):
        yield


def _watched_stream() -> TextIO | None:
    if type(sys.stdout).__module__.startswith("ipykernel."):
        return sys.stdout  # Jupyter paints stderr as a warning
    # A stand-in for stderr may have only `write`, and a windowed program has None.
    return sys.stderr if getattr(sys.stderr, "isatty", bool)() else None


def _with_bar[Item](items: Collection[Item], title: str, stream: TextIO) -> Iterator[Item]:
    bar = _bar_class()(
        desc=title,
        total=len(items),
        file=stream,
        leave=False,
        delay=QUIET_SECONDS,
        miniters=0,
        bar_format=_FORMAT,
    )
    # One item may take long, as a first one that compiles does.
    timer = threading.Timer(QUIET_SECONDS, bar.update, [0])
    timer.start()
    try:
        for item in items:
            yield item
            bar.update()
    finally:
        timer.cancel()
        timer.join()
        bar.close()


@functools.cache
def _bar_class() -> type[tqdm.tqdm]:
    """tqdm's own leaves a thread running, and its lock settles how `multiprocessing` starts."""

    class Bar(tqdm.tqdm):
        monitor_interval = 0

    Bar.set_lock(threading.RLock())
    return Bar
