"""Is this the same run, and if not, where does it first differ and why?

Names load on first use, so importing samerun loads neither NumPy nor any framework.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from samerun.core.errors import SamerunError, SamerunWarning
from samerun.recording.active import log, step

if TYPE_CHECKING:
    from samerun.checkpoints.checkpoint import Checkpoint
    from samerun.checkpoints.encoding import is_restorable
    from samerun.checkpoints.resumable import resumable
    from samerun.comparison.compare import compare, compare_ranks
    from samerun.comparison.result import Comparison, Culprit, Finding, Mismatch
    from samerun.components.component import Component, component, load_component
    from samerun.components.errors import BuildError, ComponentError
    from samerun.components.interface import InputFile, InputPath, OutputFile, OutputPath
    from samerun.components.kubeflow import (
        func_to_component_file,
        func_to_component_text,
        func_to_container_op,
        python_component,
    )
    from samerun.core.description import Setup, Table
    from samerun.core.entry import Entry
    from samerun.core.run import Run
    from samerun.dumper.dumper import TensorDumper
    from samerun.recording.recording import Recording, record
    from samerun.report.diff.markdown import render_markdown
    from samerun.report.diff.text import render_text
    from samerun.report.notebook import render_html
    from samerun.report.saving import save_report
    from samerun.setup.changes import Change
    from samerun.setup.describe import describe
    from samerun.setup.models import InputSpec, trace_model
    from samerun.setup.splits import split
    from samerun.setup.traceable import traceable
    from samerun.storage.opening import load
    from samerun.symptoms.result import Health, Symptom
    from samerun.testing.assertion import assert_same
    from samerun.workflows.explain import explain
    from samerun.workflows.health import health
    from samerun.workflows.precision import precision

__version__ = "0.1.0"

_HOMES = {
    "explain": "workflows.explain",
    "compare": "comparison.compare",
    "Comparison": "comparison.result",
    "Culprit": "comparison.result",
    "Finding": "comparison.result",
    "Recording": "recording.recording",
    "record": "recording.recording",
    "render_text": "report.diff.text",
    "Entry": "core.entry",
    "Run": "core.run",
    "load": "storage.opening",
    "describe": "setup.describe",
    "traceable": "setup.traceable",
    "trace_model": "setup.models",
    "InputSpec": "setup.models",
    "split": "setup.splits",
    "Setup": "core.description",
    "Table": "core.description",
    "Change": "setup.changes",
    "render_html": "report.notebook",
    "TensorDumper": "dumper.dumper",
    "assert_same": "testing.assertion",
    "Mismatch": "comparison.result",
    "Component": "components.component",
    "component": "components.component",
    "load_component": "components.component",
    "BuildError": "components.errors",
    "ComponentError": "components.errors",
    "InputFile": "components.interface",
    "OutputFile": "components.interface",
    "InputPath": "components.interface",
    "OutputPath": "components.interface",
    "python_component": "components.kubeflow",
    "func_to_component_text": "components.kubeflow",
    "func_to_component_file": "components.kubeflow",
    "func_to_container_op": "components.kubeflow",
    "Checkpoint": "checkpoints.checkpoint",
    "is_restorable": "checkpoints.encoding",
    "resumable": "checkpoints.resumable",
    "save_report": "report.saving",
    "render_markdown": "report.diff.markdown",
    "compare_ranks": "comparison.compare",
    "health": "workflows.health",
    "precision": "workflows.precision",
    "Health": "symptoms.result",
    "Symptom": "symptoms.result",
}

__all__ = [
    "BuildError",
    "Change",
    "Checkpoint",
    "Comparison",
    "Component",
    "ComponentError",
    "Culprit",
    "Entry",
    "Finding",
    "Health",
    "InputFile",
    "InputPath",
    "InputSpec",
    "Mismatch",
    "OutputFile",
    "OutputPath",
    "Recording",
    "Run",
    "SamerunError",
    "SamerunWarning",
    "Setup",
    "Symptom",
    "Table",
    "TensorDumper",
    "assert_same",
    "compare",
    "compare_ranks",
    "component",
    "describe",
    "explain",
    "func_to_component_file",
    "func_to_component_text",
    "func_to_container_op",
    "health",
    "is_restorable",
    "load",
    "load_component",
    "log",
    "precision",
    "python_component",
    "record",
    "render_html",
    "render_markdown",
    "render_text",
    "resumable",
    "save_report",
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
