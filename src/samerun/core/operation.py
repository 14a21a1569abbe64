"""An operation: one tensor function that ran inside a module, with its line of source."""

from __future__ import annotations

import math
from typing import Literal

from msgspec import Struct

from samerun.core.entry import Count, Digest, Shape

SCRIPT = "(script)"
"""The name under which `ops` chooses the code that runs outside any module, such as a loss."""


class Line(Struct, frozen=True, omit_defaults=True, gc=False):
    """A line of source. `file` is relative to the project where it lies inside it."""

    file: str
    line: Count
    function: str = ""
    text: str = ""
    """The line as it was written, without its indentation and with secrets masked."""
    origin: Literal["project", "library", "torch"] = "project"
    """Whether it is the user's code, an installed library's, or that of one of torch's layers."""
    reads: tuple[Line, ...] = ()
    """The rest of its statement, and the lines that set the names in it."""


class Value(Struct, frozen=True, omit_defaults=True, gc=False):
    """The digest of a tensor that an operation took or gave."""

    dtype: str
    shape: Shape
    digest: Digest
    sketch: bytes = b""
    total: float = 0.0
    """The sum of its finite elements, over `digest.peak`."""
    tracked: bool = False
    """For an operand: autograd follows it."""
    unmasked: Digest | None = None
    """For a tensor that is masked with a huge negative number, its digest with -inf there. The
    sketch and the total then go with this one."""

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)


class Operation(Struct, frozen=True, kw_only=True, gc=False):
    """One of torch's operators, as a run that was recorded with `ops` saw it.

    Attributes:
        name: The operator, as in `div` or `native_layer_norm`.
        phase: `forward`, or `backward` where autograd ran it.
        rank, step, number: Its identity. `number` counts the operations of a step.
        model, module, call: The innermost module call that it belongs to; None outside any.
        line: Where it was asked for: in the user's code or, for a library's module, in the
            library's. For a backward operation this is its custom `backward` or hook if it has
            one, and otherwise `forward_line`.
        forward, forward_line: For a backward operation, the number and the line of the forward
            operation that it differentiates.
        operands, results: The digests of its tensors.
        arguments: Its other arguments, as text.

    Example:
        >>> import torch
        >>> with samerun.record("runs/a", ops="*") as run:
        ...     _ = run.watch(torch.nn.Tanh())(torch.ones(2))
        >>> operation = samerun.load("runs/a").operations[-1]
        >>> operation.name, operation.results[0].digest.nonfinite
        ('tanh', 0)
    """

    name: str
    phase: Literal["forward", "backward"] = "forward"
    rank: int = 0
    step: int = 0
    number: int = 0
    position: int = 0
    """The entries of its step with a lower position came before it."""
    model: str | None = None
    module: str | None = None
    call: int = 0
    line: Line | None = None
    stack: tuple[Line, ...] = ()
    """The lines that were running, innermost first."""
    made_at: Line | None = None
    """For an operation of one of torch's layers, the line that constructed the layer."""
    construction: tuple[Line, ...] = ()
    """The lines that were running when its module was constructed, innermost first."""
    operands: tuple[Value, ...] = ()
    results: tuple[Value, ...] = ()
    inner: tuple[Value, ...] = ()
    """For a fused operation, the values that its spelled-out forms pass through."""
    arguments: str = ""
    node: str = ""
    """For a backward operation, its autograd node, as in `DivBackward0`."""
    forward: int | None = None
    forward_line: Line | None = None


class SourceLine(Struct, frozen=True):
    """A line that a comparison blames, in the `reference` or the `candidate`, and the operator
    that points at it."""

    side: str
    file: str
    line: int
    operation: str
    text: str = ""


class Divergence(Struct, frozen=True):
    """What happens at the candidate's likeliest line."""

    operands_agree: bool = False
    factor: float | None = None
    """Its result over the reference's, where that is a constant."""
    arguments: tuple[str, str] | None = None
    """The reference's and the candidate's, where both give one operator the same tensors."""
    backward: bool = False
    harmless_edits: int = 0
    """How many other edited lines end in values that the reference has too."""
