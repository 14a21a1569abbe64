"""Coarse arithmetic that a module's float32 inputs and outputs do not show."""

import torch
from torch import nn

from samerun.adapters.torch import compat
from samerun.adapters.torch.arrays import dtype_name

_WITHOUT_MATMUL = (
    nn.Embedding,
    nn.LayerNorm,
    nn.GroupNorm,
    nn.RMSNorm,
    nn.Identity,
    compat.NormBase,
    compat.DropoutBase,
)
_CUDNN = (compat.ConvBase, nn.RNNBase)


def hidden_precision(module: nn.Module | None) -> str | None:
    """Return the format that autocast or TF32 may have used inside the call just made."""
    if module is None or isinstance(module, _WITHOUT_MATMUL):
        return None
    if (lowered := autocast_precision()) is not None:
        return lowered
    weight = next(iter(compat.own_parameters(module).values()), None)
    if weight is None or not weight.is_cuda or weight.dtype != torch.float32:
        return None
    cudnn = isinstance(module, _CUDNN) and torch.backends.cudnn.enabled
    backend = torch.backends.cudnn.conv if cudnn else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return "tfloat32" if backend.fp32_precision == "tf32" else None


def autocast_precision() -> str | None:
    """Return the dtype that autocast is lowering operations to, if it is on."""
    for device in ("cuda", "cpu", "mps", "xpu"):
        if torch.is_autocast_enabled(device):
            return dtype_name(torch.get_autocast_dtype(device))
    return None
