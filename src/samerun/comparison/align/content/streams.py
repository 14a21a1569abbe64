"""One run's step as the tensors that it made, and which of them fed which."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from msgspec import structs

from samerun.comparison.align.alignment import REBUILT
from samerun.comparison.align.content.layouts import Table, layouts_of
from samerun.comparison.align.content.ranks import ON_RANK
from samerun.core.dtypes import family
from samerun.core.entry import Entry
from samerun.core.precision import coarser
from samerun.core.run import Step
from samerun.storage.in_memory import with_digest

Module = tuple[str | None, str | None]
ALL_CALLS = -1
"""In place of `Stream.occurrence`: every call that a loop made, stacked."""


@dataclass(eq=False)
class Stream:
    """The tensor that one place in the model gave, in each forward pass of the step."""

    occurrence: int
    """How many times the name came earlier in the same pass."""
    entries: list[Entry] = field(default_factory=list)
    passes: list[int] = field(default_factory=list)
    tensor: Tensor = field(init=False, repr=False)

    @property
    def first(self) -> Entry:
        """The first pass's entry."""
        return self.entries[0]

    @property
    def module(self) -> Module:
        """The module on whose boundary it lies."""
        return self.first.model, self.first.module

    @cached_property
    def name(self) -> str:
        """A name that tells it from the step's other streams."""
        turn = {0: "", ALL_CALLS: " (all calls)"}.get(self.occurrence, f" #{self.occurrence}")
        return qualified(self.first.model, self.first.name) + turn


@dataclass(eq=False)
class Tensor:
    """One value, under every name that it was recorded by. The first stream's code made it."""

    streams: list[Stream]
    time: int
    result: bool = False
    """The program was given it as a model's output or, with no model, logged it last."""
    feeds: list[Tensor] = field(default_factory=list, repr=False)

    @property
    def first(self) -> Entry:
        """The entry of the code that made it."""
        return self.streams[0].first

    @cached_property
    def floating(self) -> bool:
        """Whether it holds floats."""
        return family(self.first.dtype or "") == "float"

    @cached_property
    def constant(self) -> bool:
        """Whether it has many elements that are all equal, so that it could match by chance."""
        digests = [entry.digest for entry in self.streams[0].entries if entry.digest]
        values = {value for digest in digests for value in (digest.low, digest.high)}
        return len(values) == 1 and self.first.size > 1

    @property
    def is_data(self) -> bool:
        """Whether the program gave it to a model."""
        return self.first.kind == "input" and is_outermost(self.first)

    @property
    def is_loop(self) -> bool:
        """Whether it is a stack of the calls that one pass made of a module."""
        return self.streams[0].occurrence == ALL_CALLS

    @property
    def is_cache(self) -> bool:
        """Whether it lies in an object that a model returns beside its results."""
        return self.first.holder is not None and self.first.kind == "output" and not self.result

    @cached_property
    def tables(self) -> list[Table]:
        """The ways to read it as rows."""
        stream = self.streams[0]
        layouts = layouts_of(frozenset(entry.shape for entry in stream.entries))
        return [Table(stream.entries, stream.passes, *layout) for layout in layouts]


def qualified(model: str | None, name: str) -> str:
    """Return a name with its model's, unless that is the only usual one."""
    return name if model in (None, "model") else f"{model}: {name}"


def is_outermost(entry: Entry) -> bool:
    """Whether the program made the entry's call, directly or through a method like `generate`."""
    return entry.caller is None or entry.in_method


def is_numeric(entry: Entry) -> bool:
    """Whether the entry is a tensor of real numbers, with elements."""
    return family(entry.dtype or "") in ("float", "integer") and entry.size > 0


def digested(entry: Entry) -> Entry:
    """Return a tensor's entry with a digest, which a file's lacks."""
    return entry if entry.digest else structs.replace(with_digest(entry), file=REBUILT)


class Forward:
    """The inputs, outputs and logged values of one run's step."""

    def __init__(self, step: Step) -> None:
        entries = [e for e in step.entries if e.kind in ("input", "output", "value")]
        self.watched = any(entry.kind == "output" for entry in entries)
        self.others = [e for e in entries if not is_numeric(e) and e.kind != "input"]
        """Text, gaps and the like, which can pair by name only."""
        self.others = [entry for entry in self.others if is_outermost(entry)]
        # A cache is handed to every layer, and holds copies of what the layers made.
        entries = [e for e in entries if is_numeric(e) and (not e.holder or is_outermost(e))]
        self.precision: str | None = None
        for names in {(entry.dtype, entry.precision) for entry in entries}:
            self.precision = coarser(self.precision, coarser(*names))
        self.streams = _streams(entries, self.watched)
        self.tensors = self._tensors()
        self.by_module: dict[tuple[Module, str], list[Stream]] = defaultdict(list)
        for stream in self.streams:
            self.by_module[stream.module, stream.first.kind].append(stream)
        self.by_name = {stream.name: stream for stream in self.streams}
        self._connect()

    @property
    def results(self) -> list[Tensor]:
        """What the program got out of the step."""
        return [tensor for tensor in self.tensors if tensor.result]

    def content(self, tensor: Tensor) -> object:
        """Return what a result shares with the inner tensor that it passes on."""
        return tuple(entry.digest and entry.digest.hash for entry in tensor.streams[0].entries)

    def was_given(self, stream: Stream) -> bool:
        """Whether the program passed one of a stream's tensors to a model."""
        given = {e.digest for t in self.tensors if t.is_data for e in t.streams[0].entries}
        return any(entry.digest in given for entry in stream.entries)

    def copies_of(self, stream: Stream) -> list[Stream]:
        """Return the same stream on other ranks, where it has these shapes and other values."""
        model, shapes = (
            (stream.first.model or "").partition(ON_RANK)[0],
            [e.shape for e in stream.entries],
        )
        return [
            other
            for other in (tensor.streams[0] for tensor in self.results)
            if other.first.name == stream.first.name and other.occurrence == stream.occurrence
            if (other.first.model or "").partition(ON_RANK)[0] == model
            if [e.shape for e in other.entries] == shapes
            if self.content(other.tensor) != self.content(stream.tensor)
        ]

    def type_around(self, module: Module) -> str | None:
        """Return the class of the module whose code calls this one."""
        outputs = self.by_module.get((module, "output"), [])
        around = outputs and self.by_module.get(((module[0], outputs[0].first.caller), "output"))
        return around[0].first.module_type if around else None

    def _tensors(self) -> list[Tensor]:
        """Group streams of equal content. A result stands alone, since the other run's last line
        may differ where this one's passes a tensor on."""
        single = [s for s in self.streams if s.occurrence != ALL_CALLS]
        outputs = [s for s in single if s.first.kind == "output" and is_outermost(s.first)]
        plain = [stream for stream in outputs if not stream.first.holder] or outputs
        # What a script passes from one model to the next is no result. What it feeds back is.
        given: dict[object, list[Entry]] = defaultdict(list)
        for stream in single:
            for entry in stream.entries if stream.first.kind == "input" else ():
                if is_outermost(entry):
                    given[entry.digest and entry.digest.hash].append(entry)

        def passed_on(stream: Stream) -> bool:
            return all(
                any(e.position > own.position for e in given[own.digest and own.digest.hash][-1:])
                for own in stream.entries
            )

        results = {stream for stream in plain if not passed_on(stream)}
        if not self.watched:
            arrays = [stream for stream in single if stream.first.size > 1]
            results = set((arrays or single)[-1:])
        known: dict[object, Tensor] = {}
        for stream in self.streams:
            content = tuple((e.digest and e.digest.hash, e.shape) for e in stream.entries)
            key = stream if stream in results else (content, tuple(stream.passes))
            if key not in known:
                known[key] = Tensor([], len(known), stream in results)
            stream.tensor = known[key]
            stream.tensor.streams.append(stream)
        return list(known.values())

    def _connect(self) -> None:
        """A tensor feeds the outputs of the calls that it is passed to or, if it is passed to
        none, the next tensor that the code around it makes."""
        made: dict[Module, Tensor] = {}
        following = None
        for tensor in reversed(self.tensors):
            if tensor.is_loop:
                tensor.feeds = [following] if following else []
                continue
            takers = [
                output.tensor
                for stream in tensor.streams
                if stream.first.kind == "input"
                for output in self.by_module[stream.module, "output"]
                if output.occurrence == stream.occurrence
            ]
            last = next((s.first for s in tensor.streams[::-1] if s.first.kind == "output"), None)
            around = (last.model, last.caller) if last else (None, None)
            tensor.feeds = _later(tensor, takers)
            if not tensor.feeds and last and not is_outermost(last):
                outputs = [stream.tensor for stream in self.by_module[around, "output"]]
                tensor.feeds = [made[around]] if around in made else _later(tensor, outputs)
            if not (tensor.feeds or tensor.result) and following:
                tensor.feeds = [following]
            if tensor.floating and not tensor.constant:
                first, following = tensor.first, tensor
                made[first.model, first.caller if first.kind == "input" else first.module] = tensor


def _later(tensor: Tensor, others: list[Tensor]) -> list[Tensor]:
    return [o for o in dict.fromkeys(others) if o.time > tensor.time and not o.first.holder]


def _streams(entries: list[Entry], watched: bool) -> list[Stream]:
    """Sort entries into streams, in the order of their first entries."""
    starts = {(e.model, e.call) for e in entries if e.kind == "input" and is_outermost(e)}
    passes = max(Counter(model for model, _ in starts).values(), default=0)
    logs = Counter(entry.name for entry in entries if entry.kind == "value")
    if not watched and entries:
        passes = logs[entries[0].name]
    current: dict[str | None, int] = {}
    seen: Counter[object] = Counter()
    streams: dict[object, Stream] = {}
    loops: dict[object, list[tuple[Entry, int]]] = defaultdict(list)
    for entry in map(digested, entries):
        begins = entry.kind == "input" and is_outermost(entry)
        if begins or (not watched and entry.name == entries[0].name):
            current[entry.model] = current[None] = entry.call
        once_a_pass = entry.kind == "value" and logs[entry.name] == passes
        number = entry.call if once_a_pass else current.get(entry.model, 0)
        name = entry.model, entry.kind, entry.name
        occurrence = seen[name, number]
        seen[name, number] += 1
        if (stream := streams.get((name, occurrence))) is None:
            stream = streams[name, occurrence] = Stream(occurrence)
        stream.entries.append(entry)
        stream.passes.append(number)
        loops[name].append((entry, number))
        if occurrence == 1:
            streams.setdefault((name, ALL_CALLS), Stream(ALL_CALLS))
    for name, calls in loops.items():  # type: ignore[assignment]
        if stacked := streams.get((name, ALL_CALLS)):
            stacked.entries, stacked.passes = [e for e, _ in calls], [n for _, n in calls]
    return list(streams.values())
