"""The values inside fused operations, so that one can be held against its spelled-out form.

Each function takes an operator's arguments by name, and yields what the usual ways to write it out
pass through. They run on the side: the program gets the fused kernel's own result.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

_MOST_SCORES = 2**26
"""Attention with more scores than this is left closed. They may not fit beside the model."""


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None, is_causal: bool = False, scale: float | None = None, **_: Any,
) -> Iterator[Tensor]:  # fmt: skip
    if math.prod(query.shape[:-1]) * key.shape[-2] > _MOST_SCORES:
        return
    if query.ndim > 2 and 1 < key.shape[-3] < query.shape[-3]:
        groups = query.shape[-3] // key.shape[-3]
        key, value = (tensor.repeat_interleave(groups, -3) for tensor in (key, value))
        yield from (key, value)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    yield from (query * scale, key * scale, key.mT, scores := query @ key.mT)
    yield (scores := scores * scale)
    if is_causal:
        seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        blank = torch.zeros_like(seen, dtype=scores.dtype)
        yield from (seen, ~seen, blank.masked_fill(~seen, -math.inf))
        yield (scores := scores.masked_fill(~seen, -math.inf))
    if (mask := attn_bias if attn_mask is None else attn_mask) is not None:
        hides = mask.dtype == torch.bool
        yield (scores := scores.masked_fill(~mask, -math.inf) if hides else scores + mask)
    yield from _softmax(scores, -1)
    yield scores.softmax(-1)


def _softmax(self: Tensor, dim: int, **_: Any) -> Iterator[Tensor]:
    top = self.amax(dim, keepdim=True)
    yield from (top, self - top, self.logsumexp(dim, keepdim=True))
    for powers in (self.exp(), (self - top).exp()):
        yield from (powers, total := powers.sum(dim, keepdim=True), total.log())


def _log_softmax(self: Tensor, dim: int, **_: Any) -> Iterator[Tensor]:
    yield from _softmax(self, dim)
    yield self.softmax(dim)


def _normalised(x: Tensor, axes: list[int], eps: float, centre: bool = True) -> list[Tensor]:
    """The last is the result, before any weight."""
    mean = x.mean(axes, keepdim=True)
    centred = x - mean if centre else x
    variance = (squares := centred.square()).mean(axes, keepdim=True)
    deviation = (variance + eps).sqrt()
    found = [mean, centred, squares, variance, variance + eps, deviation, 1 / deviation]
    return [*found, centred / deviation]


def _layer_norm(
    input: Tensor, normalized_shape: list[int], weight: Tensor | None = None,
    eps: float | None = None, centre: bool = True, **_: Any,
) -> Iterator[Tensor]:  # fmt: skip
    eps = (1e-5 if centre else torch.finfo(input.dtype).eps) if eps is None else eps
    yield from (found := _normalised(input, list(range(-len(normalized_shape), 0)), eps, centre))
    if weight is not None:
        yield found[-1] * weight


def _rms_norm(**arguments: Any) -> Iterator[Tensor]:
    return _layer_norm(centre=False, **arguments)


def _per_channel(x: Tensor, weight: Tensor | None) -> Iterator[Tensor]:
    if weight is not None:
        yield x * weight.reshape(-1, *[1] * (x.ndim - 2))


def _group_norm(
    input: Tensor, weight: Tensor | None, group: int, eps: float, **_: Any
) -> Iterator[Tensor]:
    yield from (found := _normalised(input.reshape(len(input), group, -1), [-1], eps))
    yield from _per_channel(found[-1].reshape(input.shape), weight)


def _batch_norm(
    input: Tensor, weight: Tensor | None, training: bool, eps: float, **_: Any
) -> Iterator[Tensor]:
    if training:
        yield from (found := _normalised(input, [0, *range(2, input.ndim)], eps))
        yield from _per_channel(found[-1], weight)


def _gelu(self: Tensor, approximate: str = "none") -> Iterator[Tensor]:
    if approximate == "tanh":
        yield from (cube := self**3, term := 0.044715 * cube, self + term)
        yield from (inner := math.sqrt(2 / math.pi) * (self + term), step := inner.tanh())
    else:
        yield from (inner := self / math.sqrt(2), step := inner.erf())
    yield from (self / 2, 1 + step, (1 + step) / 2)


def _silu(self: Tensor) -> Iterator[Tensor]:
    yield from (-self, (-self).exp(), 1 + (-self).exp(), self.sigmoid())


def _addmm(mat1: Tensor, mat2: Tensor, **_: Any) -> Iterator[Tensor]:
    yield mat1 @ mat2


def _linear(input: Tensor, weight: Tensor, **_: Any) -> Iterator[Tensor]:
    yield input @ weight.t()


def _baddbmm(batch1: Tensor, batch2: Tensor, alpha: float = 1, **_: Any) -> Iterator[Tensor]:
    yield from (product := batch1 @ batch2, product * alpha)


def _mse_loss(self: Tensor, target: Tensor, **_: Any) -> Iterator[Tensor]:
    yield from (self - target, target - self, (self - target).square())


def _nll_loss(self: Tensor, target: Tensor, ignore_index: int, **_: Any) -> Iterator[Tensor]:
    if self.ndim == 2:
        kept = target != ignore_index
        picked = self.gather(1, (target * kept)[:, None])[:, 0] * kept
        yield from (kept, kept.sum(), picked, -picked, picked.sum(), -picked.sum())


_FORMS: dict[str, Callable[..., Iterator[Tensor]]] = {
    "softmax": _softmax,
    "safe_softmax": _softmax,
    "log_softmax": _log_softmax,
    "layer_norm": _layer_norm,
    "native_layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "fused_rms_norm": _rms_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "cudnn_batch_norm": lambda epsilon, **others: _batch_norm(eps=epsilon, **others),
    "gelu": _gelu,
    "silu": _silu,
    "addmm": _addmm,
    "linear": _linear,
    "baddbmm": _baddbmm,
    "mse_loss": _mse_loss,
    "nll_loss_forward": _nll_loss,
}


def inner_values(name: str, arguments: dict[str, Any]) -> Iterator[Tensor]:
    """Yield what lies inside the operator of this name; nothing for one that is not fused."""
    attends = name.startswith("scaled_dot_product") and "backward" not in name
    if (form := _attention if attends else _FORMS.get(name)) is not None:
        yield from form(**arguments)
