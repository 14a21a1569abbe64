"""A watched model's modules and weights by name, with wrappers stripped."""

import inspect
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from samerun.adapters.torch import compat
from samerun.adapters.torch.modules import join, named_modules, own_class
from samerun.adapters.torch.shards import sharded_parameters
from samerun.core.protocols import Site
from samerun.watchers.torch.choices import selects


class Weight(NamedTuple):
    """A module's parameter or buffer. A tied one has the key and owner of its first use."""

    attribute: str
    key: str
    owner: str
    owner_type: str
    buffer: bool
    sharded: Any = None
    """FSDP2's record of it."""

    def site(self, model: "Model") -> Site:
        """Return where the entries of this weight belong."""
        site = Site(model.name, self.owner, self.owner_type, None, self.buffer)
        return site.with_facts(tied=model.ties[self.key]) if self.key in model.ties else site

    def lasting(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor that training moves: under FSDP2 the shard, not its gathered copy."""
        return tensor if self.sharded is None else cast(torch.Tensor, self.sharded.sharded_param)


@dataclass
class Member:
    """One module of a model."""

    path: str
    module: weakref.ref[nn.Module]
    module_type: str
    container: bool
    selects: bool = False
    """Whether its own code makes a discrete choice, which rounding can flip."""
    weights: list[Weight] = field(default_factory=list)
    children: list["Member"] = field(default_factory=list)

    def tensors(self) -> Iterator[tuple[Weight, torch.Tensor]]:
        """Yield the weights as they are now. Lazy ones are left out until they exist."""
        module = self.module()
        for weight in self.weights if module is not None else ():
            assert module is not None
            holder = (compat.own_buffers if weight.buffer else compat.own_parameters)(module)
            tensor = holder[weight.attribute] if weight.attribute in holder else None  # noqa: SIM401
            if tensor is not None and not nn.parameter.is_lazy(tensor):
                yield weight, tensor


class Model:
    """A watched model, and what the current step has seen of it. Does not keep it alive."""

    def __init__(self, name: str, root: nn.Module) -> None:
        self.name, self.root = name, weakref.ref(root)
        self.ever_called = False
        self.precision: str | None = None
        """The coarsest dtype in the model's calls so far."""
        self.trained: dict[str, str | None] = {}
        """The precision of the gradients that have moved each parameter."""
        self.calls: Counter[str] = Counter()
        self.recorded: set[str] = set()
        self.compiled: set[str] = set()
        self.unseen: set[str] = set()
        """The modules that ran, but were too deep to be recorded."""
        self.methods: Counter[str] = Counter()
        """The step's calls of methods other than `forward`."""
        self.members: dict[int, Member] = {}
        self.index()

    def index(self) -> None:
        """Read the module tree afresh: programs add and swap modules as they go."""
        root = self.root()
        by_path: dict[str, Member] = {}
        first_use: dict[int, Weight] = {}
        self.ties: dict[str, tuple[str, ...]] = {}
        members, sharded = {}, dict[tuple[int, str], Any]()
        for path, module in named_modules(root) if root is not None else ():
            kind = own_class(module)
            sharded |= sharded_parameters(module)
            container = inspect.getattr_static(kind, "forward") is nn.Module.forward
            member = Member(path, weakref.ref(module), kind.__name__, container, selects(module))
            members[id(module)] = by_path[path] = member
            if path:
                by_path[path.rpartition(".")[0]].children.append(member)
            for buffer, holder in ((False, compat.own_parameters), (True, compat.own_buffers)):
                for name, tensor in holder(module).items():
                    own = Weight(name, join(path, name), path, kind.__name__, buffer)
                    first = own if tensor is None else first_use.setdefault(id(tensor), own)
                    if first is not own:
                        self.ties[first.key] = (*self.ties.get(first.key, ()), own.key)
                    member.weights.append(
                        first._replace(
                            attribute=name, buffer=buffer, sharded=sharded.get((id(module), name))
                        )
                    )
        self.members = members

    def member(self, module: nn.Module) -> Member | None:
        """Return `module`'s place in this model, if it has one."""
        member = self.members.get(id(module))
        return member if member is not None and member.module() is module else None

    def tensors(self) -> Iterator[tuple[Weight, torch.Tensor]]:
        """Yield the weights of all its modules."""
        for member in self.members.values():
            yield from member.tensors()

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each parameter and buffer."""
        return {w.key: tuple(t.shape) for w, t in self.tensors()}

    def end_step(self) -> list[tuple[str, str]]:
        """Forget the step. Return the path and reason of each module that it did not see."""
        unseen = []
        for member in self.members.values() if self.calls or self.compiled else ():
            if member.path not in self.calls and not member.container:
                inside = member.path in self.unseen or any(
                    not c or member.path.startswith(f"{c}.") for c in self.compiled
                )
                unseen.append((member.path, "compiled" if inside else "not_called"))
        self.calls, self.recorded, self.compiled = Counter(), set(), set()
        self.methods, self.unseen = Counter(), set()
        return unseen
