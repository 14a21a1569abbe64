"""The TensorDumper class. docs/tensordumper.md lists where it differs from ACCV-Lab's."""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from samerun.adapters.nests import is_array
from samerun.core.errors import MissingError, StateError, UsageError
from samerun.dumper.tree import (
    Capture,
    DumpType,
    Frozen,
    Leaf,
    checked_type,
    insert,
    settle_frozen,
    walk,
)

if TYPE_CHECKING:
    from samerun.core.entry import Kind

Axes = Sequence[int] | None


@dataclass
class _State:
    folder: Path
    count: int = 0
    nests: dict[Kind, dict[str, Any]] = field(default_factory=lambda: {"value": {}, "gradient": {}})
    ranges: list[str] = field(default_factory=list)
    converters: dict[type, Callable[[Any], Any]] = field(default_factory=dict)
    ragged_per_sample: bool | None = None
    actions: dict[int, Callable[[], Any]] = field(default_factory=dict)
    tolerances: dict[str, Any] | None = None


class TensorDumper:
    """Collects tensors and gradients, and dumps them or compares them with an earlier dump.

    It stands in for the class of that name in NVIDIA's ACCV-Lab. Every `TensorDumper()` in a
    process is the same object. Until it is enabled, every method returns at once.

    Args:
        dump_dir: The folder for the numbered dumps. Giving it enables the dumper, which is an
            error if it is enabled already.

    Example:
        >>> import numpy as np
        >>> dumper = samerun.TensorDumper("dumps")
        >>> dumper.add_tensor_data("batch.x", np.arange(3.0), dumper.Type.JSON)
        >>> dumper.dump()
        >>> dumper.reset_dump_count()  # back to dump 0, where a second run would start
        >>> dumper.add_tensor_data("batch.x", np.arange(3.0), dumper.Type.JSON)
        >>> dumper.compare_to_dumped_data()
        TensorDumper: no differences from dump 0
        >>> dumper.disable()
    """

    Type = DumpType
    _instance: ClassVar[TensorDumper | None] = None
    _state: _State | None

    def __new__(cls, dump_dir: str | os.PathLike[str] | None = None) -> TensorDumper:
        if TensorDumper._instance is None:
            TensorDumper._instance = super().__new__(cls)
            TensorDumper._instance._state = None
        if dump_dir is not None:
            TensorDumper._instance.enable(dump_dir)
        return TensorDumper._instance

    @property
    def is_enabled(self) -> bool:
        """Whether `enable` has been called."""
        return self._state is not None

    def enable(self, dump_dir: str | os.PathLike[str]) -> None:
        """Start collecting, for dumps in `dump_dir`."""
        if self._state is not None:
            raise StateError(f"TensorDumper is already enabled, for {self._state.folder}")
        self._state = _State(Path(dump_dir).absolute())

    def disable(self) -> None:
        """Stop collecting, and forget the waiting data, the count and all settings."""
        self._state = None

    def add_tensor_data(
        self,
        path: str,
        data: Any,
        dump_type: DumpType,
        dump_type_override: Mapping[Any, DumpType] | None = None,
        permute_axes: Axes = None,
        permute_axes_override: Mapping[Any, Axes] | None = None,
        exclude: Iterable[Any] | None = None,
    ) -> None:
        """Copy a tensor or a nest, or what a function returns, to the dotted `path`."""
        if self._state is not None:
            self._add(
                "value",
                path,
                data,
                dump_type,
                dump_type_override,
                permute_axes,
                permute_axes_override,
                exclude,
            )

    def add_grad_data(
        self,
        path: str,
        data: Any,
        dump_type: DumpType,
        dump_type_override: Mapping[Any, DumpType] | None = None,
        permute_grad_axes: Axes = None,
        permute_grad_axes_override: Mapping[Any, Axes] | None = None,
        exclude: Iterable[Any] | None = None,
    ) -> None:
        """Ask for the gradients of these tensors, which `set_gradients` then computes."""
        if self._state is not None:
            self._add(
                "gradient",
                path,
                data,
                dump_type,
                dump_type_override,
                permute_grad_axes,
                permute_grad_axes_override,
                exclude,
            )

    def set_gradients(self, function_values: Any) -> None:
        """Compute the waiting gradients of a scalar tensor, or of the sum of a list of them."""
        if self._state is not None and (waiting := self._waiting_gradients(ask_again=True)):
            from samerun.adapters.torch.dumping import gradients

            found = gradients(function_values, [leaf.request for _, leaf in waiting])
            for (path, leaf), gradient in zip(waiting, found, strict=True):
                leaf.take(gradient, path)

    def set_dump_type_for_all(
        self, dump_type: DumpType, include_tensors: bool = True, include_grads: bool = True
    ) -> None:
        """Change the type of all that has been added so far."""
        if self._state is not None:
            for nest, included in zip(
                self._state.nests.values(), (include_tensors, include_grads), strict=True
            ):
                for _, item in walk(nest) if included else ():
                    if isinstance(leaf := item.leaf if isinstance(item, Frozen) else item, Leaf):
                        leaf.type = checked_type(dump_type)

    def dump(self, dump_if_empty: bool = True) -> None:
        """Write the next dump, clear the data and count up."""
        if (state := self._state) is None:
            return
        if state.tolerances is not None:
            self.compare_to_dumped_data(**{"compare_if_empty": dump_if_empty, **state.tolerances})
        elif dump_if_empty or any(state.nests.values()):
            from samerun.dumper.writing import write_dump

            self._require_gradients()
            write_dump(state.folder, state.count, state.nests)
            self._advance(state)

    def compare_to_dumped_data(
        self,
        eps_numerical_data: float = 1e-6,
        num_errors_per_tensor_to_show: int = 1,
        allow_missing_data_in_current: bool = False,
        as_warning: bool = False,
        *,
        allow_missing_data_in_previous: bool = False,
        compare_if_empty: bool = True,
    ) -> None:
        """Compare the data with the next dump, within an absolute tolerance.

        Raises `ValueError` for a difference. On success, or with `as_warning`, it clears the data
        and counts up.
        """
        if (state := self._state) is None or not (compare_if_empty or any(state.nests.values())):
            return
        from samerun.comparison.policy.limits import Tolerance
        from samerun.dumper.checking import check, summary
        from samerun.storage.foreign.dumps import find_dump

        Tolerance(atol=eps_numerical_data)
        self._require_gradients()
        if (folder := find_dump(state.folder, state.count)) is None:
            raise MissingError(f"there is no dump {state.count} in {state.folder}")
        problems = check(folder, state.nests, eps_numerical_data, num_errors_per_tensor_to_show)
        allowed = {
            "missing": allow_missing_data_in_current,
            "extra": allow_missing_data_in_previous,
        }
        if absent := [text for status, text in problems if allowed.get(status)]:
            warnings.warn(f"Not compared with {folder}:\n{summary(absent)}", stacklevel=2)
        if wrong := [text for status, text in problems if not allowed.get(status)]:
            message = f"The data differs from {folder} (dumped -> current):\n{summary(wrong)}"
            if not as_warning:
                raise ValueError(message)
            warnings.warn(message, stacklevel=2)
        else:
            print(f"TensorDumper: no differences from dump {state.count}")
        self._advance(state)

    def set_dump_is_compare(self, **tolerances: Any) -> None:
        """Turn each `dump()` into `compare_to_dumped_data(**tolerances)`."""
        if self._state is not None:
            inspect.signature(self.compare_to_dumped_data).bind(**tolerances)
            self._state.tolerances = tolerances

    def reset_dump_count(self) -> None:
        """Go back to dump 0."""
        self.set_dump_count(0)

    def set_dump_count(self, count: int) -> None:
        """Make `count` the number of the next dump."""
        if self._state is not None:
            if not isinstance(count, int) or count < 0:
                raise UsageError(f"the dump count must be a whole number, not {count!r}")
            self._state.count = count
            self._state.actions.pop(count, int)()

    def perform_after_dump_count(self, count: int, action: Callable[[], Any]) -> None:
        """Call `action` once, when `count` dumps or comparisons are done. Each count has one."""
        if self._state is not None:
            self._state.actions[count] = action

    def register_custom_converter(
        self, data_type: type, converter_func: Callable[[Any], Any]
    ) -> None:
        """Pass values of exactly this type through `converter_func` when they are added."""
        if self._state is not None:
            self._state.converters[data_type] = converter_func

    def enable_ragged_batch_dumping(self, as_per_sample: bool = False) -> None:
        """Dump ragged batches as their padded data and sizes, or as a list of samples."""
        if self._state is not None:
            self._state.ragged_per_sample = bool(as_per_sample)

    def run_if_enabled(self, func: Callable[[], Any]) -> None:
        """Call `func` only when enabled."""
        if self._state is not None:
            func()

    def push_range(self, range_name: str | Callable[[], str]) -> None:
        """Prefix the paths that follow with a name, or with what a function returns."""
        if self._state is not None:
            self._state.ranges.append(str(range_name() if callable(range_name) else range_name))

    def pop_range(self) -> None:
        """Undo the latest `push_range`."""
        if self._state is not None:
            if not self._state.ranges:
                raise StateError("pop_range was called with no range open")
            self._state.ranges.pop()

    def _add(
        self,
        kind: Kind,
        path: str,
        data: Any,
        dump_type: Any,
        types: Any,
        axes: Axes,
        permutations: Any,
        exclude: Any,
    ) -> None:
        state = self._state
        assert state is not None
        if callable(data) and type(data) not in state.converters and not is_array(data):
            data = data()
        excluded = [exclude] if isinstance(exclude, str) else list(exclude or ())
        capture = Capture(
            kind == "gradient",
            state.converters,
            state.ragged_per_sample,
            types or {},
            permutations or {},
            excluded,
        )
        path = ".".join([*state.ranges, path])
        insert(state.nests[kind], path, capture.nest(data, path, checked_type(dump_type), axes))

    def _waiting_gradients(self, ask_again: bool = False) -> list[tuple[str, Leaf]]:
        if self._state is not None:
            settle_frozen(self._state.nests["gradient"], ask_again)
        items = walk(self._state.nests["gradient"]) if self._state else ()
        return [
            (".".join(keys), item)
            for keys, item in items
            if isinstance(item, Leaf) and item.request
        ]

    def _require_gradients(self) -> None:
        if waiting := self._waiting_gradients():
            raise UsageError(
                f"the gradient of {waiting[0][0]} is not set: call set_gradients first"
            )

    def _advance(self, state: _State) -> None:
        state.nests = {"value": {}, "gradient": {}}
        state.count += 1
        for count in sorted(count for count in state.actions if count <= state.count):
            state.actions.pop(count, int)()
