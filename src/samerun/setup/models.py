"""Noting where a model came from, and what it is given."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from samerun.adapters import nests, objects
from samerun.adapters.registry import adapter_of
from samerun.core.description import Table
from samerun.core.errors import UsageError
from samerun.setup.describe import describe
from samerun.setup.reader import Reader
from samerun.setup.traceable import detached

M = TypeVar("M")


def trace_model(
    model: M,
    model_fn: Callable[..., Any],
    optimizer_fn: Any = None,
    weights_path: str | os.PathLike[str] | None = None,
    index: int | None = None,
) -> M:
    """Note on a model how it was made, so that `describe` and recordings show it.

    Nothing is called or loaded. Returns the model, which gains the method `fe_summary()`, short for
    `describe(model).tables`.

    Args:
        model: A torch or Keras model.
        model_fn: The function that built it.
        optimizer_fn: Its optimizer, the function that makes it, or a list with one for each
            model that `model_fn` returns.
        weights_path: The file or folder that its weights came from. Its contents are hashed.
        index: Which model this is, where `model_fn` returns several. It also picks from a list
            of optimizers.

    Example:
        >>> import torch
        >>> def build():
        ...     return torch.nn.Linear(4, 2)
        >>> model = samerun.trace_model(build(), build)
        >>> samerun.describe(model)["Linear.model_fn"].name
        'build'
    """
    if isinstance(optimizer_fn, list | tuple):
        if index is None and len(optimizer_fn) > 1:
            raise UsageError("with a list of optimizers, index must say which is this model's")
        if not -len(optimizer_fn) <= (index or 0) < len(optimizer_fn):
            raise UsageError(f"index {index} is outside the {len(optimizer_fn)} optimizers")
        optimizer_fn = optimizer_fn[index or 0]
    notes = {"model_fn": model_fn, "index": index, "optimizer_fn": optimizer_fn}
    if weights_path is not None:
        notes |= {
            "weights_path": Path(weights_path),
            "weights_hash": file_hash(Path(weights_path)),
        }
    read = Reader().read_all((name, item) for name, item in notes.items() if item is not None)
    # Past the frameworks' own __setattr__, which would track it as state.
    vars(model)["fe_summary"] = _Origin(model, detached(read))
    return model


def file_hash(path: Path) -> str:
    """Hash the contents of a file, or the names and contents of a folder's files."""
    if not path.exists():
        return "<unread: there is no such file>"
    digest = xxhash.xxh3_128()
    for file in filter(Path.is_file, walk(path)):
        digest.update(os.fsencode(file.relative_to(path)))
        with file.open("rb") as stream:
            while block := stream.read(2**22):
                digest.update(block)
    return digest.hexdigest()


def walk(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield `path` and all that lies below it, through links to folders too."""
    yield path
    if path.is_dir() and (real := path.resolve()) not in above:
        for child in sorted(path.iterdir()):
            yield from walk(child, (*above, real))


class _Origin:
    """A traced model's `fe_summary`. It follows the model into copies and pickles."""

    def __init__(self, model: object, notes: dict[str, Any]) -> None:
        self._model, self.notes = model, notes

    def __call__(self) -> list[Table]:
        return describe(self._model).tables

    def __reduce__(self) -> tuple[Any, ...]:
        return _Origin, (self._model, self.notes)


@dataclass(frozen=True)
class TensorSpec:
    """One tensor of an `InputSpec`."""

    shape: tuple[int, ...]
    dtype: str
    device: str
    framework: str

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)} on {self.device}"


@dataclass(frozen=True)
class InputSpec:
    """The shapes, dtypes and devices of a model's input, without its values.

    Make one with `InputSpec.of(batch)`. `dummy()` then builds a stand-in for that batch.

    Attributes:
        shape, dtype, device: The input's dicts, lists and tuples, with each tensor replaced by
            its shape, its dtype's name or its device's name.
        nest: The same containers, with all three and the framework in place of each tensor.

    Example:
        >>> import numpy as np
        >>> spec = samerun.InputSpec.of({"image": np.zeros((1, 3), "float32")})
        >>> spec.shape, spec.dtype
        ({'image': (1, 3)}, {'image': 'float32'})
        >>> spec.dummy()
        {'image': array([[1., 1., 1.]], dtype=float32)}
    """

    nest: Any

    @classmethod
    def of(cls, value: object) -> InputSpec:
        """Return the spec of an input.

        Args:
            value: A tensor, or nested dicts, lists and tuples of them. Whatever is not a tensor
                is kept as it is.
        """

        def spec(leaf: Any) -> Any:
            if not objects.is_tensor(type(leaf)):
                return leaf
            shape = tuple(map(int, leaf.shape))
            adapter = adapter_of(leaf)
            return TensorSpec(
                shape, objects.dtype_name(leaf), adapter.device(leaf), adapter.library
            )

        return cls(nests.map_leaves(spec, value))

    def dummy(self) -> Any:
        """Return tensors of ones, in the same containers."""
        return self._map(lambda t: objects.ones(t.framework, t.shape, t.dtype, t.device))

    @property
    def shape(self) -> Any:
        """Each tensor's shape."""
        return self._map(lambda tensor: tensor.shape)

    @property
    def dtype(self) -> Any:
        """The name of each tensor's dtype."""
        return self._map(lambda tensor: tensor.dtype)

    @property
    def device(self) -> Any:
        """The name of each tensor's device."""
        return self._map(lambda tensor: tensor.device)

    def _map(self, function: Callable[[TensorSpec], Any]) -> Any:
        return nests.map_leaves(
            lambda leaf: function(leaf) if isinstance(leaf, TensorSpec) else leaf,
            self.nest,
            TensorSpec,
        )
