"""Putting a checkpoint's state back into live objects, wholly or not at all.

Everything is checked, and every change is planned, before anything is touched. An object's own
`load_state_dict` cannot be checked beforehand, so those run first and are undone if one fails.
"""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, MutableMapping
from functools import partial
from pathlib import Path
from typing import Any

from samerun.adapters import objects, randomness, variables
from samerun.adapters.nests import is_distributed, is_torch_tensor
from samerun.adapters.registry import ancestry
from samerun.checkpoints import composite_arrays, plain_values
from samerun.checkpoints.encoding import MAPPINGS, SEQUENCES, has_state_dict, module_state
from samerun.core.errors import FormatError, SamerunError, UsageError
from samerun.setup.introspection import stored_attributes
from samerun.storage.capture import own_part
from samerun.storage.checkpoints.folder import CheckpointFile, State, Tagged

ABSENT: Any = object()
Action = Callable[[], object]


class MisfitError(UsageError):
    """A live object cannot take what was saved. The message names the member and key."""


def _other_shape(path: str, saved: Any, live: Any) -> MisfitError:
    was, now = (f"{objects.dtype_name(t)}{list(t.shape)}" for t in (saved, live))
    return MisfitError(f"{path} was saved as {was}, and now is {now}")


class Plan:
    """The changes that restore one checkpoint. `restored` holds the ids of the objects reached."""

    def __init__(self, file: CheckpointFile, members: dict[str, Any]) -> None:
        self._file, self._members = file, list(members.values())
        self._loads: list[tuple[str, Action, Action]] = []
        self._writes: list[Action] = []
        self.restored: set[int] = set()
        for name, live in members.items():
            if name not in file.saved.members:
                raise MisfitError(f"{name} is not in it; it holds {', '.join(file.saved.members)}")
            try:
                in_place = self._value(file.saved.members[name], live, name) is live
            except SamerunError:
                raise
            except Exception as error:  # a document that no save wrote, or a member's own code
                problem = f"{type(error).__name__}: {error}".splitlines()[0]
                raise MisfitError(f"{name} cannot take what was saved: {problem}") from error
            if not in_place:
                raise MisfitError(
                    f"{name} was saved with another type or shape, and cannot be changed in place"
                )

    def carry_out(self) -> None:
        """Make the changes."""
        for done, (path, load, _) in enumerate(self._loads):
            try:
                load()
            except Exception as error:
                for _, _, undo in reversed(self._loads[: done + 1]):
                    try:
                        undo()
                    except Exception:  # an object that refuses every state has not changed
                        continue
                raise MisfitError(
                    f"{path} refused its state: {type(error).__name__}: {error}"
                ) from error
        for write in self._writes:
            write()

    def _value(self, state: State, live: Any, path: str, fresh: bool = False) -> Any:
        """Return what the holder of `live` is to hold: `live` itself wherever that can be.

        With `fresh`, it is always a new value, and `live` serves only as a pattern.
        """
        if not isinstance(state, Tagged):
            return state
        tag = state.tag
        if tag in plain_values.FROM_TEXT:
            return plain_values.FROM_TEXT[tag](state.note)
        if tag == "subclass":
            return self._subclass(state, live, path)
        if tag == "composite":
            saved = composite_arrays.put_together(state.note, self._only(state, path))
            return saved if fresh else self._composite(saved, live, path)
        if tag == "path":
            return Path(self._only(state, path))
        if tag == "tensor" and (self._file.shard(state) or (not fresh and is_distributed(live))):
            return self._shard(state, live, path, fresh)
        if tag == "tensor":
            return self._tensor(state, ABSENT if fresh else live, path)
        if tag in MAPPINGS:
            return self._mapping(state, live, path, fresh)
        if tag in SEQUENCES:
            return self._sequence(state, live, path, fresh)
        if tag == "frame":
            from samerun.adapters import pandas

            frame = pandas.put_together(self._only(state, path))
            if fresh or not objects.is_frame(type(live)) or live.ndim != frame.ndim:
                return frame
            self._writes.append(partial(pandas.overwrite, live, frame))
            return live
        self.restored.add(id(live))
        if tag == "enum" and isinstance(live, enum.Enum) and state.note in type(live).__members__:
            return type(live)[state.note]
        if tag == "generator" and randomness.is_generator(live):
            load = partial(randomness.set_state, live)
            self._loads.append(
                (
                    path,
                    partial(load, self._only(state, path)),
                    partial(load, randomness.get_state(live)),
                )
            )
        elif tag == "variables" and variables.held_variables(live) is not None:
            self._variables(state, live, path)
        elif tag == "module" and objects.is_torch_module(type(live)):
            self._module(state, live, path)
        elif tag == "object" and state.note in (base.__name__ for base in type(live).__mro__):
            self._object(state, live, path)
        elif tag != "live" or live is ABSENT:
            was = state.note if tag in ("object", "module") else tag
            now = "does not exist" if live is ABSENT else f"is a {type(live).__name__}"
            raise MisfitError(
                f"{path} was saved as a {was}, and now {now}; build it before restoring"
            )
        return live

    def _only(self, state: Tagged, path: str, pattern: Any = ABSENT) -> Any:
        if not state.parts:
            raise FormatError(f"{self._file.path} is damaged: {path} is empty")
        return self._value(state.parts[0][1], pattern, path, fresh=True)

    def _subclass(self, state: Tagged, live: Any, path: str) -> Any:
        """A subclass of `str` or `float` is known only from the value that it replaces."""
        plain = self._only(state, path)
        if type(live).__name__ != state.note or not isinstance(live, type(plain)):
            return plain
        made = type(plain).__new__(type(live), plain)
        self._attributes(state, made, path)
        return made

    def _composite(self, saved: Any, live: Any, path: str) -> Any:
        if composite_arrays.fits(live, saved):
            self._writes.append(partial(composite_arrays.overwrite, live, saved))
            return live
        if objects.is_tensor(type(live)) and variables.is_variable(live):
            raise _other_shape(path, saved, live)
        return saved

    def _tensor(self, state: Tagged, live: Any, path: str) -> Any:
        stored = self._file.stored(state)
        if state.note[1] == "scalar":
            return self._file.view(stored).copy()[()]
        if composite_arrays.is_sparse(live):
            return self._composite(
                variables.make(self._file.view(stored), *state.note[1:]), live, path
            )
        if objects.is_tensor(type(live)):
            shape, dtype = tuple(live.shape), objects.dtype_name(live)
            fits = dtype == self._file.view(stored).dtype.name
            if fits and shape == stored.shape and variables.is_writable(live):
                self._writes.append(lambda: variables.write(live, self._file.view(stored)))
                return live
            # An array may have grown, as a history does. A weight may not.
            grew = (
                shape[1:] == stored.shape[1:] and (fits or not shape or 0 in shape)
            ) or 0 in shape
            if variables.is_variable(live) or not grew:
                raise MisfitError(
                    f"{path} was saved as {stored.dtype}{list(stored.shape)}, "
                    f"and now is {dtype}{list(shape)}"
                )
        return variables.make(self._file.view(stored), *state.note[1:])

    def _shard(self, state: Tagged, live: Any, path: str, fresh: bool) -> Any:
        """A part of a DTensor goes back only where this rank holds that same part."""
        stored, saved, (local, now) = (
            self._file.stored(state),
            self._file.shard(state),
            own_part(live),
        )
        if saved != now or tuple(local.shape) != stored.shape:
            was, held = (
                f"the part at {list(s.offset)} of {list(s.shape)}, "
                f"placed as {', '.join(s.placements)}"
                if s
                else "a whole tensor"
                for s in (saved, now)
            )
            raise MisfitError(
                f"{path} was saved as {was}, and now is {held}; use the same ranks and placements"
            )
        if not fresh:
            self._tensor(state, local, path)
            return live
        from samerun.adapters.torch.shards import placed_like

        return placed_like(live, variables.make(self._file.view(stored), "torch", "cpu"))

    def _mapping(self, state: Tagged, live: Any, path: str, fresh: bool) -> Any:
        pattern = live if isinstance(live, MutableMapping) else {}
        items = {}
        for saved_key, part in state.parts:
            key = self._value(saved_key, ABSENT, path)
            # Not by indexing, which would add to a defaultdict.
            items[key] = self._value(part, pattern.get(key, ABSENT), f"{path}.{key}", fresh)
        if fresh or pattern is not live:
            return MAPPINGS[state.tag](items)
        self._writes += [live.clear, lambda: [live.__setitem__(*item) for item in items.items()]]
        return live

    def _sequence(self, state: Tagged, live: Any, path: str, fresh: bool) -> Any:
        base = SEQUENCES[state.tag]
        alike = isinstance(live, base)
        pattern = list(live) if alike and not isinstance(live, set | frozenset) else []
        pattern += [ABSENT] * (len(state.parts) - len(pattern))
        items = [
            self._value(part, pattern[n], f"{path}.{n}", fresh)
            for n, (_, part) in enumerate(state.parts)
        ]
        if alike and isinstance(live, tuple) and len(live) == len(items):
            unchanged = not fresh and all(new is old for new, old in zip(items, live, strict=True))
            return live if unchanged else getattr(type(live), "_make", tuple)(items)
        made = base(items) if state.note is None else base(items, state.note)
        if fresh or not alike or not hasattr(live, "clear"):
            return made
        self._writes += [
            live.clear,
            partial(live.update if isinstance(live, set) else live.extend, items),
        ]
        return live

    def _variables(self, state: Tagged, live: Any, path: str) -> None:
        parts = {str(key): part for key, part in state.parts}
        optimizer = parts.pop("optimizer", None)
        variables.build_optimizer(live, len(parts), self._members)
        held = variables.held_variables(live) or []
        # Keras makes a model's metric variables in its first step. They are reset each epoch.
        count = len(held) - len(getattr(live, "metrics_variables", ()))
        if len(held) != len(parts) and not (
            hasattr(live, "metrics_variables") and state.note == count
        ):
            raise MisfitError(
                f"{path} was saved with {len(parts)} variables, and "
                f"now has {len(held)}; is it built?"
            )
        for (name, part), variable in zip(parts.items(), held, strict=False):
            self._value(part, variable, f"{path}.{name}")
        if optimizer is not None and getattr(live, "optimizer", None) is not None:
            self._members = [live, *(member for member in self._members if member is not live)]
            self._value(optimizer, live.optimizer, f"{path}.optimizer")

    def _module(self, state: Tagged, live: Any, path: str) -> None:
        keys = dict(zip(module_state(live), current := live.state_dict(), strict=True))
        saved = state.parts[0][1] if state.parts else None
        parts = {str(key): part for key, part in saved.parts} if isinstance(saved, Tagged) else {}
        if lonely := sorted(keys.keys() ^ parts.keys()):
            where = "was not saved" if lonely[0] in keys else "was saved, and the model lacks it"
            raise MisfitError(f"{path}.{lonely[0]} {where}")
        loaded, checked, sparse = copy.copy(current), True, {}
        for key, part in parts.items():
            now = current[keys[key]]
            tensor = isinstance(part, Tagged) and part.tag == "tensor" and self._file.stored(part)
            if composite_arrays.is_sparse(now) or (
                isinstance(part, Tagged) and part.note == "sparse" and is_torch_tensor(now)
            ):
                # torch's own load fails where the number of stored elements has changed.
                sparse[key] = self._value(part, ABSENT, f"{path}.{key}", fresh=True)
                if not composite_arrays.fits(now, sparse[key]):
                    raise _other_shape(f"{path}.{key}", sparse[key], now)
            elif (
                tensor
                and isinstance(part, Tagged)
                and (self._file.shard(part) or is_distributed(now))
            ):
                if tensor.dtype != objects.dtype_name(now):
                    raise MisfitError(
                        f"{path}.{key} was saved as {tensor.dtype}, and "
                        f"now is {objects.dtype_name(now)}"
                    )
                loaded[keys[key]] = self._shard(part, now, f"{path}.{key}", fresh=True)
            elif (
                isinstance(part, Tagged)
                and tensor
                and objects.is_tensor(type(now))
                and not key.endswith("_extra_state")
            ):
                stored = self._file.stored(part)
                shape = (
                    stored.shape
                    if "torch.UninitializedTensorMixin" in ancestry(type(now))
                    else tuple(now.shape)
                )
                if (objects.dtype_name(now), shape) != (stored.dtype, stored.shape):
                    raise MisfitError(
                        f"{path}.{key} was saved as {stored.dtype}{list(stored.shape)}, and "
                        f"now is {objects.dtype_name(now)}{list(shape)}"
                    )
                loaded[keys[key]] = variables.make(
                    self._file.view(stored), *part.note[1:], copy=False
                )
            else:
                loaded[keys[key]], checked = (
                    self._value(part, now, f"{path}.{key}", fresh=True),
                    False,
                )
        from samerun.adapters.torch.modules import module_tree

        modules = module_tree(live)
        self.restored.update(map(id, modules))
        if checked:
            self._writes.append(partial(live.load_state_dict, loaded))
        else:
            unchanged = {id(current[keys[key]]): current[keys[key]] for key in sparse}
            self._loads.append(
                (
                    path,
                    partial(live.load_state_dict, loaded),
                    partial(live.load_state_dict, copy.deepcopy(current, unchanged)),
                )
            )
        held = live.state_dict(keep_vars=True) if sparse else {}
        for key, saved in sparse.items():
            self._writes.append(partial(composite_arrays.overwrite, held[keys[key]], saved))
        self._attributes(state, modules[0], path)

    def _object(self, state: Tagged, live: Any, path: str) -> None:
        if state.parts and state.parts[0][0] == "" and has_state_dict(live):
            names, current = ancestry(type(live)), live.state_dict()
            if "torch.Optimizer" in names:
                from samerun.adapters.torch.state import optimizer_mismatch, optimizer_pattern

                loaded = self._only(state, path, optimizer_pattern(live, current))
                if problem := optimizer_mismatch(live, loaded):
                    raise MisfitError(f"{path}.{problem}")
            else:  # an optimizer replaces its state, where others may write into theirs
                loaded, current = self._only(state, path, current), copy.deepcopy(current)
            self._loads.append(
                (
                    path,
                    partial(live.load_state_dict, loaded),
                    partial(live.load_state_dict, current),
                )
            )
            if "torchdata.StatefulDataLoader" in names:
                # This starts its pass now. Later, that would draw from the restored random state.
                self._loads.append((path, live.state_dict, int))
        self._attributes(state, live, path)

    def _attributes(self, state: Tagged, live: Any, path: str) -> None:
        current = stored_attributes(live)
        for name, part in state.parts:
            if name != "":
                before = current.get(str(name), ABSENT)
                if (value := self._value(part, before, f"{path}.{name}")) is not before:
                    self._writes.append(partial(object.__setattr__, live, str(name), value))
