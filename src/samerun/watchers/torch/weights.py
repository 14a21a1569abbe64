"""Naming every weight that training touches, and recording those that change by hand."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import nn

from samerun.adapters.nests import is_distributed
from samerun.adapters.torch import compat
from samerun.adapters.torch.modules import unwrap
from samerun.core.protocols import Sink, Site
from samerun.watchers.torch.calls import Call, Listener
from samerun.watchers.torch.model import Model
from samerun.watchers.torch.watched import WatchedModels

_HELD_BYTES = 256 * 2**20
"""Up to this much of the weights is kept alive after a training step. A script's models
are often gone before its recording ends."""


class Named(NamedTuple):
    """A weight, and the site and name of its entries."""

    site: Site
    key: str
    tensor: torch.Tensor


def sample(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """Return `size` elements of this rank's part of a tensor, always from the same places."""
    local = tensor.detach() if not is_distributed(tensor) else compat.local_tensor(tensor).detach()
    local = local if local.layout == torch.strided else local.to_dense()
    if not local.numel():
        return local.real.new_zeros(size)
    places = _places(local.numel(), size, local.device)
    picked = local.view(-1).index_select(0, places) if local.is_contiguous() else local.take(places)
    return picked.real


@lru_cache(maxsize=1024)
def _places(count: int, size: int, device: torch.device) -> torch.Tensor:
    # Steps of a large prime visit every element of a small tensor, and spread over a large one.
    return torch.arange(size, device=device) * 2_654_435_761 % count


class Weights(Listener):
    """Knows the watched models' weights, and those of the models that the program never calls."""

    def __init__(self, sink: Sink, models: WatchedModels) -> None:
        self._sink, self._models = sink, models
        self._born: list[weakref.ref[nn.Module]] = []
        self._unwatched: list[Model] = []
        self._resting: dict[Model, torch.Tensor] = {}
        """A sample of each unwatched model that has not been seen to change."""
        self._class_names: Counter[str] = Counter()
        self.optimized: set[int] = set()
        self._stepped: set[int] = set()
        self._with_gradients: set[int] = set()
        self._passes, self._recorded_at = 0, dict[str, int]()
        self._held: list[Named] = []
        """The weights of the last step that trained, for the end of the recording."""
        self._step_trains = False
        self._held_roots: list[nn.Module] = []
        self._ever_trained = self.in_search = False

    def notice(self, modules: Iterable[nn.Module]) -> None:
        """Take note of modules that may never be called."""
        self._born += map(weakref.ref, modules)

    def index(self) -> dict[int, Named]:
        """Return every known weight by its id."""
        self._sort_out()
        for model in self._models.alive():
            if not model.calls:
                self._models.refresh(model)
        named = (m for m in self._unwatched if m.name)
        return {id(n.tensor): n for m in (*named, *self._models.alive()[::-1]) for n in _named(m)}

    def claim(self, parameters: list[torch.Tensor]) -> None:
        """Name the unwatched models that hold these parameters, which an optimizer is moving."""
        wanted = set(map(id, parameters))
        nameless = [m for m in self._unwatched if not m.name]
        owners = {
            id(n.tensor): m for m in nameless[::-1] for n in _named(m) if id(n.tensor) in wanted
        }
        for parameter in parameters:
            if (model := owners.get(id(parameter))) is not None and not model.name:
                self._name(model)

    def trained(self) -> None:
        """A backward pass or an optimizer's step is about to happen, so weights may change."""
        self._passes, self._ever_trained = self._passes + 1, True
        if not self._step_trains:
            self._step_trains = True
            self._sort_out()
            found = [n for m in self._models.alive() for n in _named(m)]
            self._held = found if sum(n.tensor.nbytes for n in found) <= _HELD_BYTES else []
            roots = [root for m in self._unwatched if (root := m.root()) is not None]
            small = sum(p.nbytes for root in roots for p in root.parameters()) <= _HELD_BYTES
            self._held_roots = roots * small

    def record(self, named: Named, kind: str = "weight") -> None:
        """Record a weight as it is now."""
        if kind == "update":
            self._stepped.add(id(named.tensor))
            if named.tensor.grad is not None:
                self._with_gradients.add(id(named.tensor))
        site = named.site.with_facts(stateful=True) if self.in_search else named.site
        self._sink.add(kind, site, named.key, named.tensor)

    def entered(self, call: Call, arguments: list[tuple[str, Any]]) -> None:
        """Record again what may have changed since this step first used it: by a hand-written
        optimizer, or after a real one. Between micro-batches, an optimizer's weights are spared."""
        if not call.outermost or call.recomputed:
            return
        model = call.model
        last, self._recorded_at[model.name] = self._recorded_at.get(model.name), self._passes
        for named in _named(model) if last is not None and last != self._passes else ():
            key = id(named.tensor)
            if named.key in model.recorded and (key in self._stepped or key not in self.optimized):
                self._stepped.discard(key)
                self.record(named)

    def end_step(self) -> None:
        """Record the models that training may have changed without calling them."""
        if self._step_trains:
            self._wake()
            for model in self._models.alive():  # it ran where no call can be seen
                if not model.ever_called and any(
                    id(n.tensor) in self._with_gradients for n in _named(model)
                ):
                    model.compiled.add("")
            idle = [m for m in self._models.alive() if not (m.ever_called or m.compiled)]
            for model in (*idle, *(m for m in self._unwatched if m.name)):
                for named in self._own(model):
                    self.record(named)
        self._step_trains = False
        self._stepped, self._with_gradients, self._recorded_at = set(), set(), {}

    def finish(self) -> None:
        """Record the weights that the run ends with. Without training, only the buffers of a model
        in training mode can have moved."""
        self._step_trains = self._ever_trained
        final = {(n.site.model, n.key): n for n in self._held}
        for model in self._models.alive():
            training = (root := model.root()) is not None and root.training
            for named in _named(model) if model.ever_called else ():
                if self._ever_trained or (training and named.site.buffer):
                    final[model.name, named.key] = named
        with self._sink.unchanging():
            for named in final.values():
                self.record(named, "final_weight")

    def release(self) -> None:
        """Let go of everything that was kept alive."""
        self._held, self._held_roots = [], []

    def searching(self, parameters: list[torch.Tensor]) -> None:
        """An optimizer is about to call its closure again, with these parameters moved."""
        self._stepped.update(map(id, parameters))
        self.in_search = True

    def _sort_out(self) -> None:
        """Find the roots among the modules that have been noticed, and drop those now watched."""
        born = {id(m): m for ref in self._born if (m := ref()) is not None}
        self._born = []
        born = {k: m for k, m in born.items() if _is_whole(m) and not self._models.owner(unwrap(m))}
        if born:
            born |= {id(root): root for m in self._unwatched if (root := m.root()) is not None}
            inner = {id(c) for m in born.values() for c in compat.own_children(m).values()}
            known = {id(m.root()): m for m in self._unwatched}
            roots = {id(unwrap(m)): unwrap(m) for key, m in born.items() if key not in inner}
            self._unwatched = [known.get(key) or Model("", root) for key, root in roots.items()]
        self._unwatched = [
            m
            for m in self._unwatched
            if (root := m.root()) is not None and not self._models.owner(root)
        ]
        self._resting = {
            m: self._resting[m] if m in self._resting else self._fingerprint(m)
            for m in self._unwatched
            if not m.name
        }

    def _wake(self) -> None:
        """Name the unwatched models that have begun to change, the one that moved most first."""
        moves = []
        for model in self._unwatched:
            if not model.name and (before := self._resting.get(model)) is not None:
                now = self._fingerprint(model)
                moved = float((now - before).abs().sum()) if now.shape == before.shape else 0.0
                self._resting[model] = now
                moves += [(moved, model)] * (moved > 0)
        for _, model in sorted(moves, key=lambda move: -move[0]):
            self._name(model)

    def _fingerprint(self, model: Model) -> torch.Tensor:
        own = (n.tensor for n in self._own(model) if not (n.site.buffer or n.tensor.is_meta))
        parts = [sample(t, 8).float() for t in islice(filter(torch.is_floating_point, own), 64)]
        joined = torch.cat([p.to(parts[0].device) for p in parts]) if parts else torch.zeros(0)
        return joined.nan_to_num()

    def _own(self, model: Model) -> Iterator[Named]:
        """Yield the weights that nothing else records: a container may hold watched models."""
        watched = {
            member.path
            for member in model.members.values()
            if (module := member.module()) is not None
            and self._models.owner(module) not in (None, model)
        }
        for named in _named(model):
            if named.site.module not in watched and id(named.tensor) not in self.optimized:
                yield named

    def _name(self, model: Model) -> None:
        stem = next(iter(model.members.values())).module_type
        model.name = f"{stem}_{self._class_names[stem]}" if self._class_names[stem] else stem
        self._class_names[stem] += 1


def _is_whole(module: nn.Module) -> bool:
    """Whether its constructor has got far enough, and it is not one of torch's own graphs."""
    return len(compat.MODULE_BOOKKEEPING - vars(module).keys()) <= 1 and not isinstance(
        module, torch.fx.GraphModule | torch.jit.ScriptModule
    )


def _named(model: Model) -> Iterator[Named]:
    seen = set()
    for weight, tensor in model.tensors():
        if weight.key not in seen:
            seen.add(weight.key)
            yield Named(weight.site(model), weight.key, weight.lasting(tensor))
