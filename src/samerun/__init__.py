"""Is this the same run, and if not, where does it first differ and why?

Names load on first use, so importing samerun loads neither NumPy nor any framework.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from samerun.errors import SamerunError, SamerunWarning
from samerun.recording.active import log, step

if TYPE_CHECKING:
    from samerun.comparison.compare import compare
    from samerun.comparison.result import Comparison, Culprit, Finding, Mismatch
    from samerun.dumper.dumper import TensorDumper
    from samerun.recording.recording import Recording, record
    from samerun.report.html import render_html
    from samerun.report.text import render_text
    from samerun.setup.changes import Change
    from samerun.setup.describe import describe
    from samerun.setup.models import InputSpec, trace_model
    from samerun.setup.splits import split
    from samerun.setup.traceable import traceable
    from samerun.store.description import Setup, Table
    from samerun.store.entry import Entry
    from samerun.store.opening import load
    from samerun.store.run import Run
    from samerun.testing.assertion import assert_same

__version__ = "0.1.0"

_HOMES = {
    "compare": "comparison.compare",
    "Comparison": "comparison.result",
    "Culprit": "comparison.result",
    "Finding": "comparison.result",
    "Recording": "recording.recording",
    "record": "recording.recording",
    "render_text": "report.text",
    "Entry": "store.entry",
    "Run": "store.run",
    "load": "store.opening",
    "describe": "setup.describe",
    "traceable": "setup.traceable",
    "trace_model": "setup.models",
    "InputSpec": "setup.models",
    "split": "setup.splits",
    "Setup": "store.description",
    "Table": "store.description",
    "Change": "setup.changes",
    "render_html": "report.html",
    "TensorDumper": "dumper.dumper",
    "assert_same": "testing.assertion",
    "Mismatch": "comparison.result",
}

__all__ = [
    "Change",
    "Comparison",
    "Culprit",
    "Entry",
    "Finding",
    "InputSpec",
    "Mismatch",
    "Recording",
    "Run",
    "SamerunError",
    "SamerunWarning",
    "Setup",
    "Table",
    "TensorDumper",
    "assert_same",
    "compare",
    "describe",
    "load",
    "log",
    "record",
    "render_html",
    "render_text",
    "split",
    "step",
    "trace_model",
    "traceable",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'samerun' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"samerun.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
