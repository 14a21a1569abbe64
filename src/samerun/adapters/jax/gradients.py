"""Reading gradients without changing them.

`jax.custom_vjp` would forbid forward mode, and would change the order in which gradients are
summed, and so their bits. A mark has no result. When the backward pass comes to it, it only reads
the sums that JAX is keeping for its operands.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from samerun.adapters.jax import compat
from samerun.adapters.jax.compat import jax
from samerun.adapters.jax.taps import Axes, Value, primitive, tap

Receiver = Callable[[dict[int, Value]], None]
"""Gets the gradients that are not zero by construction, by the places of their values."""


class Boundary:
    """The start and end of one call. Each input gets the share of its gradient that the call alone
    passes back, and each output and weight gets its whole gradient."""

    def __init__(self) -> None:
        self.differentiated = False
        self._inputs: Sequence[Any] = ()

    def start(self, inputs: Sequence[Any], receive: Receiver) -> None:
        """Mark the call's inputs, before it uses them."""
        self._inputs = inputs
        _mark(self, partial(_send_shares, self, receive), inputs)

    def weights(self, values: Sequence[Any], receive: Receiver) -> None:
        """Mark weights, before the call uses them."""
        _mark(self, partial(_send_sums, receive), values)

    def end(self, outputs: Sequence[Any], receive: Receiver) -> None:
        """Mark the call's outputs."""
        inputs, self._inputs = self._inputs, ()
        returned = {at for at, value in enumerate(inputs) if any(value is o for o in outputs)}
        _mark(self, partial(_open_shares, self, returned), inputs)
        _mark(self, partial(_send_sums, receive), outputs)


Sums = dict[int, tuple[Any, tuple[int, ...]]]
"""By a value's place: the running sum of its gradient, and its mapped axes."""


class _Reader:
    def __init__(self, boundary: Boundary, read: Callable[[Sums], None]) -> None:
        self.boundary, self.read = boundary, read

    def __repr__(self) -> str:
        return "samerun"


def _mark(boundary: Boundary, read: Callable[[Sums], None], values: Sequence[Any]) -> None:
    places = tuple(
        at
        for at, value in enumerate(values)
        if isinstance(value, jax.core.Tracer)
        and jax.dtypes.issubdtype(value.dtype, jax.numpy.inexact)
    )
    if places:
        mark_p.bind(
            *(values[at] for at in places),
            reader=_Reader(boundary, read), places=places, axes=((),) * len(places), linear=False,
        )  # fmt: skip


def _send_sums(receive: Receiver, sums: Sums) -> None:
    _send(receive, {at: (total.val, axes) for at, (total, axes) in sums.items()})


def _open_shares(boundary: Boundary, returned: set[int], sums: Sums) -> None:
    for at, (total, _) in sums.items():
        if "shares" not in vars(total):
            total.shares = {}
            total.accum = partial(_add, total)
        total.shares[boundary, at] = [total.val] if at in returned else []


def _add(total: Any, term: Any) -> None:
    compat.Accumulator.accum(total, term)
    for terms in total.shares.values() if term is not None else ():
        terms.append(term)


def _send_shares(boundary: Boundary, receive: Receiver, sums: Sums) -> None:
    found = {}
    for at, (total, axes) in sums.items():
        if terms := vars(total).get("shares", {}).pop((boundary, at), None):
            found[at] = reduce(compat.ad.add_tangents, terms), axes
        if vars(total).get("shares") == {}:
            del total.shares, total.accum
    _send(receive, found)


def _send(receive: Receiver, gradients: Sums) -> None:
    found = {at: item for at, item in gradients.items() if type(item[0]) is not compat.ad.Zero}
    if found:
        places, (values, axes) = list(found), zip(*found.values(), strict=True)
        tap(lambda arrived: receive(dict(zip(places, arrived, strict=True))), values, axes)


def _differentiate(
    values: Any,
    tangents: Any,
    *,
    reader: _Reader,
    places: tuple[int, ...],
    axes: Axes,
    linear: bool,
) -> Any:
    reader.boundary.differentiated = True
    mark_p.bind(*values, reader=reader, places=places, axes=axes, linear=linear)
    kept = [at for at, tangent in enumerate(tangents) if type(tangent) is not compat.ad.Zero]
    if kept and not linear:
        mark_p.bind(
            *(tangents[at] for at in kept), reader=reader, linear=True,
            places=tuple(places[at] for at in kept), axes=tuple(axes[at] for at in kept),
        )  # fmt: skip
    return [], []


def _transpose(
    _: object, *totals: Any, reader: _Reader, places: tuple[int, ...], axes: Axes, linear: bool
) -> None:
    if linear:
        items = zip(places, totals, axes, strict=True)
        reader.read({at: (t, own) for at, t, own in items if isinstance(t, compat.Accumulator)})


def _lower(context: Any, *_: object, **__: object) -> list[Any]:
    context.set_tokens_out(context.tokens_in)
    return []


mark_p = primitive("samerun_gradient_mark")
mark_p.def_impl(lambda *_, **__: [])
compat.mlir.register_lowering(mark_p, _lower, cacheable=False)
compat.ad.primitive_jvps[mark_p] = _differentiate
compat.accumulating_transposes[mark_p] = _transpose
