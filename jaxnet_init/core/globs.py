"""Finding paths by a glob."""

import bisect
import fnmatch
import functools
import glob as globs
import re
import sys
from collections.abc import Iterable, Iterator

# Text between wildcards, if it starts where a level does. A bracket hides what it holds.
_PLAIN_TEXT = re.compile(r"\[.*\]|(?:^|(?<=/))([^*?\[]+)", re.DOTALL)
_WILDCARD = re.compile(r"[*?\[]")


class Paths:
    """Paths, indexed so that a glob for each of thousands of layers takes no quadratic time."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = dict.fromkeys(paths)

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def matching(self, glob: str) -> list[str]:
        """The paths that a glob covers whole. `*` crosses `/`, and `*/` may stand for nothing.

        A name such as `h[0]` that is in the paths stands for itself, and is not read as a pattern.
        """
        if glob in self._paths:
            return [glob]
        pattern = "/".join(map(self._escaped, glob.split("/")))
        covers = re.compile(fnmatch.translate(pattern)).match
        lead = "/" if pattern.startswith("*/") else ""
        return [path for path in self._candidates(pattern) if covers(lead + path)]

    def _escaped(self, level: str) -> str:
        for name in (level, level.strip("*")):
            if _WILDCARD.search(name) and name in self._names:
                return level.replace(name, globs.escape(name), 1)
        return level

    def _candidates(self, pattern: str) -> Iterable[str]:
        """The paths that hold the rarest piece of the pattern's plain text."""
        spans = [self._starting_with(text) for text in _PLAIN_TEXT.findall(pattern) if text]
        if not spans:
            return self._paths
        return dict.fromkeys(self._endings[row][1] for row in min(spans, key=len))

    def _starting_with(self, text: str) -> range:
        ends = (text,), (text + chr(sys.maxunicode),)
        return range(*(bisect.bisect_left(self._endings, end) for end in ends))

    @functools.cached_property
    def _endings(self) -> list[tuple[str, str]]:
        """What each path is from each of its levels on, in order, with that path."""
        return sorted(
            (path[level.start() :], path)
            for path in self._paths
            for level in re.finditer("[^/]+", path)
        )

    @functools.cached_property
    def _names(self) -> set[str]:
        return set("/".join(self._paths).split("/"))
