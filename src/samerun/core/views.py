"""How a result shows itself: in the terminal, in a notebook, and as a file."""

import os
from typing import Any

import samerun  # The one import that runs down the layers. Names on it load on first use.


def as_text(result: Any) -> str:
    """Return the report that the command would print."""
    return samerun.render_text(result)


def as_html(result: Any) -> str:
    """Return the fragment that a notebook shows."""
    return samerun.render_html(result)


def save(result: Any, path: str | os.PathLike[str]) -> None:
    """Write a report, in the format that the suffix of `path` names, such as `.html`."""
    samerun.save_report(result, path)
