"""An entry: one value that a run computed, with its identity."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol, get_args

from msgspec import Meta, Struct

from samerun.core.errors import StateError

if TYPE_CHECKING:
    from samerun.core.dtypes import Array

Kind = Literal[
    "value", "input", "output", "parameter", "gradient", "input_gradient", "parameter_gradient",
    "loss", "loss_scale", "recomputed", "weight", "final_weight", "optimizer_weight", "settings",
    "optimizer_gradient",
    "optimizer_state", "update", "skipped",
]  # fmt: skip
TRAINING_KINDS = frozenset(get_args(Kind)[7:])
"""The kinds of `Run.training`. The first seven are those of `Run.entries`."""
GRADIENT_KINDS = frozenset(
    {"gradient", "input_gradient", "parameter_gradient", "optimizer_gradient"}
)
LATER_WEIGHT_KINDS = frozenset({"weight", "final_weight", "optimizer_weight"})
WEIGHT_VALUE_KINDS = LATER_WEIGHT_KINDS | {"parameter", "update"}
"""The kinds that hold a weight: as a step first used it, as seen later, and as an optimizer left
it."""
WEIGHT_KINDS = WEIGHT_VALUE_KINDS | {"parameter_gradient", "optimizer_gradient"}
HOLE = "(not recorded)"
"""The name of the gap that stands for a part of a step that could not be recorded."""
SAMPLE_ROWS = ("before", "after", "gradient")
"""The first rows of an `optimizer_state` entry. The others are named by its `labels`."""

Count = Annotated[int, Meta(ge=0, le=2**62)]
Shape = Annotated[tuple[Count, ...], Meta(max_length=64)]
FileName = Annotated[str, Meta(pattern=r"^[\w-]{1,80}\.safetensors$")]


def depth_of(module: str) -> int:
    """Return how far a module's path leads from the root, which has the empty path and depth 0."""
    return module.count(".") + bool(module)


class Digest(Struct, frozen=True, omit_defaults=True, gc=False):
    """A tensor's hash and statistics. `norm`, `low` and `high` cover its finite elements."""

    hash: str
    norm: float = 0.0
    low: float = 0.0
    high: float = 0.0
    nonfinite: Count = 0
    nonfinite_hash: str = ""
    nonfinite_kinds: tuple[Count, Count, Count] | None = None
    """How many elements are NaN, +inf and -inf. Early releases did not count them apart."""
    nonfinite_sum: str = ""
    """A hash of their places and kinds that a GPU can compute in one pass, as it cannot
    `nonfinite_hash`. A digest from a GPU holds this in both fields; an early one lacks it."""

    def same_nonfinite(self, other: Digest) -> bool | None:
        """Whether two tensors have their NaNs and infinities in the same places. None if one
        digest is from a GPU and the other from an early release, so that their hashes differ."""
        if self.nonfinite != other.nonfinite:
            return False
        if bool(self.nonfinite_sum) == bool(other.nonfinite_sum):
            mine, theirs = (d.nonfinite_sum or d.nonfinite_hash for d in (self, other))
            return mine == theirs
        if any(d.nonfinite_sum == d.nonfinite_hash for d in (self, other)):
            return self.hash == other.hash or None
        return self.nonfinite_hash == other.nonfinite_hash

    @property
    def peak(self) -> float:
        """The largest finite magnitude."""
        return max(abs(self.low), abs(self.high))


class Shard(Struct, frozen=True, omit_defaults=True, gc=False):
    """Where a rank's part of a DTensor lies in the whole, which has `shape`.

    A partial placement makes the part one of `terms` that `reduction` combines.
    """

    shape: Shape
    offset: Shape
    placements: tuple[str, ...] = ()
    term: Count = 0
    terms: Count = 1
    reduction: str = ""


class Source(Protocol):
    """Where an entry's data lies."""

    def view(self, entry: Entry) -> Array:
        """Return the tensor, contiguous and read-only, mapped where the file allows."""

    def sketch(self, entry: Entry) -> Array:
        """Return the tensor's sketch."""

    def row_sketch(self, entry: Entry) -> Array | None:
        """Return the sketch of the tensor's rows, if it has one."""


class MappedSource:
    """A source whose tensors lie in a file as plain bytes, so that any dtype can view them."""

    def view(self, entry: Entry, bits: bool = False) -> Array:
        """Return the tensor. With `bits`, bfloat16 comes as `dtypes.BFLOAT16_BITS`."""
        raise NotImplementedError


def view_to_measure(entry: Entry) -> Array:
    """Return a tensor for code that reads floats only through `widen` or the comparison kernel.
    A diff that reads bfloat16 no other way is spared the import of ml_dtypes."""
    source = entry.source
    return source.view(entry, True) if isinstance(source, MappedSource) else source.view(entry)


class Entry(Struct, frozen=True, omit_defaults=True, kw_only=True, gc=False):
    """One recorded value, identified by `(rank, step, kind, model, name, call)`.

    It is a tensor (`dtype` is set), a constant (`constant` is set), or a gap (`gap` says why
    the value could not be captured).

    Attributes:
        kind: `value` for a logged one; otherwise `input`, `output`, `parameter`, `gradient`,
            `input_gradient` or `parameter_gradient`.
        name: Its path, as in `blocks.0.attn.output`.
        call: How many entries of this name came before it in its step.

    Example:
        >>> with samerun.record("runs/a"):
        ...     samerun.log("loss", 0.25)
        >>> (entry,) = samerun.load("runs/a").entries
        >>> entry.kind, entry.name, float(entry.array())
        ('value', 'loss', 0.25)
    """

    kind: Kind
    name: str
    model: str | None = None
    call: Count = 0
    step: Count = 0
    rank: Count = 0
    position: Count = 0
    module: str | None = None
    module_type: str | None = None
    caller: str | None = None
    """The module whose `forward` made this call; None for an outermost call."""
    buffer: bool = False
    trainable: bool = False
    """A `parameter` that required a gradient when its step first used it."""
    dtype: str | None = None
    shape: Shape = ()
    shard: Shard | None = None
    """Set where the tensor is this rank's part of a larger one."""
    precision: str | None = None
    """The coarsest dtype that fed the value, where that is coarser than its own."""
    rounding: float | None = None
    """In a replay, the relative error that rounding alone gives this entry."""
    untyped: bool = False
    """The numbers come from JSON, so `dtype` is only what holds them."""
    digest: Digest | None = None
    constant: tuple[Literal["none", "str", "int", "empty"], str] | None = None
    gap: str | None = None
    inline: bytes | None = None
    file: FileName | None = None
    sketch: tuple[Count, Count] | None = None
    row_sketch: tuple[Count, Count] | None = None
    computed_in: str | None = None
    """The lowest precision in the code that made it, since that code's inputs."""
    independent: bool = False
    """A logged tensor whose autograd graph leads to no model."""
    stateful: bool = False
    """Its call may have read more than its recorded inputs: a cache, or what its module keeps.
    For a weight: the optimizer has evaluated the model more than once to find it."""
    selects: bool = False
    """The code that made it makes a discrete choice, such as top-k."""
    kinked: bool = False
    """The code that made it has a gradient that jumps, as ReLU's does at zero."""
    random: str | None = None
    """If the code that made it drew random numbers, a hash of the states that it drew from."""
    quantised: str | None = None
    """For a weight that is recorded as the numbers it stands for: the dtype that stores it."""
    compiler_error: float | None = None
    """For a model's output: its relative distance from that of the same graph, unoptimised."""
    tied: tuple[str, ...] = ()
    """The other names of a shared weight."""
    holder: str | None = None
    """The class of the object that the value was found inside."""
    path: str | None = None
    """The keys that lead to it, where its name could stand for other keys."""
    labels: tuple[str, ...] = ()
    """For `optimizer_state`: which elements were sampled, and then the name of each state row."""
    extended: bool = False
    """Recorders that write no `coverage.json` could not see this entry."""
    in_method: bool = False
    """Its call was made by a method that the program called directly, such as `generate`."""
    source: Any = None

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def full(self) -> bool:
        """Whether the value itself was kept, and not only its digest."""
        if self.dtype is None:
            return self.gap is None
        return self.digest is None or self.file is not None or self.inline is not None

    def array(self) -> Array:
        """Return a copy of the value, checked against its hash. A constant gives a 0-d array."""
        import numpy as np

        from samerun.core.hashing import verified

        if self.constant is not None:
            kind, text = self.constant
            value = int(text, 16) if kind == "int" else None if kind == "none" else text
            return np.array(value)
        if self.gap is not None:
            raise StateError(f"{self.name} at step {self.step} was not captured: {self.gap}")
        if not self.full:
            raise StateError(
                f"{self.name} at step {self.step} was kept as a digest only. "
                f"Record again with --steps {self.step}:{self.step + 1}."
            )
        array: Array = self.source.view(self).copy()
        if self.digest is None:
            return array
        return verified(array, self.digest.hash, f"{self.name} at step {self.step} in {self.file}")

    def __repr__(self) -> str:
        holds = f"{self.dtype}{list(self.shape)}" if self.dtype else self.constant or "gap"
        return (
            f"Entry(rank={self.rank}, step={self.step}, kind={self.kind!r}, "
            f"model={self.model!r}, name={self.name!r}, call={self.call}, {holds})"
        )


class Unobserved(Struct, frozen=True, array_like=True, gc=False):
    """A part of a model that left no entry in a step.

    `name` is a module's path for `not_called` and `compiled`, a class for `outside` (a module
    that the model calls but does not own), and an entry's name for the other reasons.
    """

    model: str
    name: str
    reason: Literal["not_called", "compiled", "outside", "not_data", "none", "inner_gradient"]


class Coverage(Struct, frozen=True, omit_defaults=True):
    """What a recording left out, and what it did to the run."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    gaps: tuple[str, ...] = ()
    """Sentences on what was not recorded."""
    unseen_training: tuple[str, ...] = ()
    """Sentences on training that happened and could not be recorded."""
    trained: bool = False
    newer_models: tuple[str, ...] = ()
    """The models of libraries that recorders which write no `coverage.json` could not watch."""
    not_torch: tuple[str, ...] = ()
    """The models of other frameworks, on which replay, dither, ops and widen do nothing."""
    dither: int | None = None
    """The seed of the noise that was added, if any was."""
    ops: tuple[str, ...] = ()
    """Globs on the modules whose operations were recorded."""
    widened: bool = False
    stopped_at: int | None = None
    """The first step that did not run, where `stop_after` ended the program."""
    depth: Count | None = None
    """Calls of deeper modules were not recorded. Steps list those modules as `compiled`, which to
    every release means that they ran unseen inside a recorded call."""

    def left_out(self, item: Unobserved) -> bool:
        """Whether a module went unseen because of `depth`, and not inside compiled code."""
        too_deep = self.depth is not None and depth_of(item.name) > self.depth
        return too_deep and item.reason == "compiled"
