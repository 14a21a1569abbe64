"""Choosing entries by name."""

import fnmatch
import re
from collections.abc import Iterable

from samerun.core.errors import UsageError


class Globs:
    """A set of names, given as `fnmatch` patterns. One string is one pattern."""

    def __init__(self, patterns: Iterable[str] | str | None) -> None:
        listed = [patterns] if isinstance(patterns, str) else list(patterns or ())
        if not all(isinstance(pattern, str) for pattern in listed):
            raise UsageError(f"patterns must be strings such as 'h.*.output', not {listed!r}")
        self.patterns = tuple(listed)
        self._regex = re.compile("|".join(map(fnmatch.translate, listed))) if listed else None

    def __bool__(self) -> bool:
        return self._regex is not None

    def __contains__(self, name: str) -> bool:
        return self._regex is not None and self._regex.match(name) is not None
