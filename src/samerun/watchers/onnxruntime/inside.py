"""The second session, which runs the same graph unoptimised and gives its inner tensors too."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import Any

from samerun.core.text import count
from samerun.watchers._shared import join
from samerun.watchers.onnxruntime.graph import Graph, subgraphs
from samerun.watchers.onnxruntime.weights import weights_by_module

onnx: Any = import_module("onnx")
ort: Any = sys.modules["onnxruntime"]
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_RANDOM = ("Random", "Multinomial", "Bernoulli")


class Inside:
    """What can be seen inside a session's graph. Making one raises if the graph cannot be read.

    Attributes:
        graph: Its calls.
        weights: Its weights, by the module whose operations read them.
        unseen: Sentences on what stays hidden.
    """

    def __init__(self, session: Any, wants: Callable[[str], bool]) -> None:
        path, options = session._model_path, session._sess_options_initial
        if path is None:
            model, folder = onnx.load_model_from_string(session._model_bytes), ""
            with suppress(RuntimeError, AttributeError):  # no such entry, or no options
                folder = options.get_session_config_entry(_DATA_FOLDER)
        else:
            model = onnx.load_model(path, format="protobuf", load_external_data=False)
            folder = os.path.dirname(os.path.abspath(path))
        nodes = list(_all_nodes(model.graph))
        if drawing := next((n for n in nodes if n.op_type.startswith(_RANDOM)), None):
            raise ValueError(f"a second session would draw other numbers at its {drawing.op_type}")
        self.producer = f"{model.producer_name} {model.producer_version}".strip()
        self.opsets = {item.domain or "ai.onnx": item.version for item in model.opset_import}
        self.graph = Graph(model.graph)
        self.weights = weights_by_module(self.graph, model.graph, folder)
        self.unseen = list(_hidden(model))
        known = {item.name for item in (*model.graph.input, *model.graph.output)}
        for call in list(self.graph.root.walk())[1:]:
            for kind, names in (("input", call.inputs), ("output", call.outputs)):
                numbered = (f"{kind}.{number}" for number in range(len(names)))
                if any(wants(join(call.path, name)) for name in (kind, *numbered)):
                    for name in (name for name in names if name not in known):
                        known.add(name)
                        model.graph.output.add().name = name
        self._names = [item.name for item in model.graph.output]
        if path is not None and _has_external_data(model.graph, nodes):
            options = ort.SessionOptions()  # an entry cannot be taken back from the user's own
            options.add_session_config_entry(_DATA_FOLDER, folder)
        self._session = _unoptimised(model, session, options or ort.SessionOptions())

    def run(self, feed: dict[str, Any]) -> dict[str, Any]:
        """Return the graph's inputs, outputs and inner tensors, by name."""
        # Past `run`, which the watcher has wrapped.
        results = self._session._sess.run(self._names, feed, None)
        return {**feed, **dict(zip(self._names, results, strict=True))}


def _unoptimised(model: Any, like: Any, options: Any) -> Any:
    """Options cannot be copied, and hold custom operators. So the user's own are borrowed."""
    quiet = {
        "graph_optimization_level": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
        "optimized_model_filepath": "",
        "enable_profiling": False,
        "log_severity_level": 4,
    }
    with ExitStack() as undo:
        for name, value in quiet.items():
            undo.callback(setattr, options, name, getattr(options, name))
            setattr(options, name, value)
        providers, settings = like.get_providers(), like.get_provider_options()
        chosen = [(name, settings.get(name, {})) for name in providers]
        return ort.InferenceSession(model.SerializeToString(), options, chosen, enable_fallback=0)


def _all_nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from _all_nodes(inner)


def _has_external_data(graph: Any, nodes: list[Any]) -> bool:
    graphs = [graph, *(inner for node in nodes for inner in subgraphs(node))]
    tensors = [t for g in graphs for t in g.initializer] + [a.t for n in nodes for a in n.attribute]
    return any(map(onnx.external_data_helper.uses_external_data, tensors))


def _hidden(model: Any) -> Iterator[str]:
    functions = {(function.domain, function.name) for function in model.functions}
    for what, nodes in (
        ("subgraphs", [node for node in model.graph.node if subgraphs(node)]),
        ("functions", [n for n in model.graph.node if (n.domain, n.op_type) in functions]),
    ):
        if nodes:
            first = f"{nodes[0].op_type} {nodes[0].name}".strip()
            yield f"the tensors inside the {what} of {count(len(nodes), 'node')}, such as {first}"
    if sparse := len(model.graph.sparse_initializer):
        yield count(sparse, "sparse weight")
