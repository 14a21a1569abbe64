"""Collecting the setup of a recording as the program reveals it."""

from __future__ import annotations

import os
import threading
import weakref
from collections import Counter
from pathlib import Path
from typing import Any

from msgspec import structs

from samerun.adapters import objects
from samerun.adapters.nests import leaves
from samerun.core.description import ENVIRONMENT, Setup, Table
from samerun.setup import environment, registry
from samerun.setup.changes import NOT_RESTORED
from samerun.setup.describe import as_node
from samerun.setup.graph import Built, Node, flatten
from samerun.setup.models import InputSpec
from samerun.setup.reader import Reader
from samerun.storage.capture import storable as storable_text

MAX_UNASKED = 200
"""How many objects of one name a recording describes unasked. A loop may build them without end."""


class SetupLog:
    """Describes objects as they are when first seen, and holds on to none of them."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._lock = threading.RLock()
        self._roots: dict[str, Any] = {}
        self._counts: Counter[str] = Counter()
        self._noticed: dict[int, Any] = {}
        self._resolved: dict[int, Node] = {}
        self._numerics: dict[str, Any] | None = None
        self._numerics_final = False
        self._git: dict[str, str] = {}
        self._git_reader: threading.Thread | None = None
        self.changed = True
        self.left_out: set[str] = set()
        self.restored: set[int] | None = None
        """In a resumed run, the ids of the objects that its checkpoint restored."""
        registry.listeners.append(self._built)

    def close(self) -> None:
        """Stop listening for traceable objects."""
        registry.listeners.remove(self._built)

    def add(self, name: str, obj: object) -> None:
        """Describe `obj` now, under a name that the user chose."""
        with self._lock:
            self._roots[name] = as_node(Reader(), obj, name)
            self._first_sight(obj)
            self.changed = True

    def add_model(self, name: str, model: object, arguments: dict[str, Any] | None) -> None:
        """Describe a watched model, with the arguments of its first call if it has had one."""
        with self._lock:
            self.note_numerics(final=arguments is not None)
            if (
                not isinstance(known := self._roots.get(name), Node)
                or "inputs" not in known.attributes
            ):
                self.add(name, model)
                if any(True for _ in getattr(model, "parameters", lambda: [model])()):
                    self._note_forgotten(name, model)
                if arguments is not None:
                    tensors = (
                        (n, v) for n, v in leaves("", arguments) if objects.is_tensor(type(v))
                    )
                    self._roots[name].attributes["inputs"] = {n: _spec(v) for n, v in tensors}

    def notice(self, role: str, obj: object) -> bool:
        """Describe an optimizer, scheduler or loader, and return True, if it is new."""
        with self._lock:
            if self._counts[role] >= MAX_UNASKED or not self._first_sight(obj):
                return False
            self.add(name := self._free_name(role), obj)
            self._note_forgotten(name, obj)
            return True

    def note_numerics(self, *, final: bool = False) -> None:
        """Read switches and seeds: at a model's first call or, failing that, the first entry."""
        if not self._numerics_final and (final or self._numerics is None):
            self._numerics, self._numerics_final = environment.numerics(), final
        if self._git_reader is None:  # only now is the program sure to be `__main__`
            folder = environment.program_folder()
            self._git_reader = threading.Thread(
                target=lambda: self._git.update(environment.git_state(folder))
            )
            try:
                self._git_reader.start()
            except RuntimeError:  # the interpreter is exiting
                self._git_reader.run()

    def setup(self) -> Setup:
        """Return everything so far, with the environment."""
        with self._lock:
            self.changed = False
            self.note_numerics()
            if self._git_reader is not None and self._git_reader.is_alive():
                self._git_reader.join()
            found = {
                **(self._numerics or {}),
                **environment.surroundings(),
                "git": self._git,
            }
            found = {name: item for name, item in found.items() if name not in self.left_out}
            roots = {**self._roots, ENVIRONMENT: Node("Environment", ENVIRONMENT, "other", found)}
            setup = flatten(roots, self._resolve)
        paths = {str(self._run), os.path.relpath(self._run), f"./{os.path.relpath(self._run)}"}
        return Setup([_relocated(table, paths) for table in setup.tables], setup.roots)

    def _note_forgotten(self, name: str, obj: object) -> None:
        if self.restored is not None and id(obj) not in self.restored:
            self._roots[name].attributes["state"] = NOT_RESTORED

    def _resolve(self, built: Built) -> Node:
        if id(built.kwargs) not in self._resolved:
            self._resolved[id(built.kwargs)] = Reader().resolve(built)
        return self._resolved[id(built.kwargs)]

    def _built(self, built: Built) -> None:
        if self._counts[built.cls.__name__] < MAX_UNASKED:
            with self._lock:
                self._roots[self._free_name(built.cls.__name__)] = built
                self.changed = True

    def _free_name(self, stem: str) -> str:
        while True:
            number = self._counts[stem]
            self._counts[stem] += 1
            if (name := f"{stem}_{number}" if number else stem) not in self._roots:
                return name

    def _first_sight(self, obj: object) -> bool:
        if not type(obj).__weakrefoffset__ or self._noticed.get(id(obj), lambda: None)() is obj:
            return False
        self._noticed[id(obj)] = weakref.ref(obj)
        return True


def _spec(tensor: Any) -> str:
    return "nested" if getattr(tensor, "is_nested", False) else str(InputSpec.of(tensor).nest)


def _relocated(value: Any, paths: set[str]) -> Any:
    """Replace the run's own folder, which is the one thing that two recordings cannot share."""
    if isinstance(value, Table):
        return structs.replace(
            value,
            arguments=_relocated(value.arguments, paths),
            attributes=_relocated(value.attributes, paths),
        )
    if isinstance(value, dict):
        return {storable_text(key): _relocated(item, paths) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_relocated(item, paths) for item in value]
    if isinstance(value, str):
        flag, equals, path = value.rpartition("=")
        return f"{flag}{equals}<run>" if path.rstrip("/") in paths else storable_text(value)
    return value
