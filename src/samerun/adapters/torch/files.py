"""Loading torch's own files without running code."""

import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import torch

from samerun.core.errors import FormatError


def load_weights(path: Path, mappable: bool) -> Any:
    """Return a file's tensors and plain containers, mapped where the format allows."""
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.sparse.check_sparse_tensor_invariants(),
        ):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except Exception as error:
        found = (
            re.search(r"GLOBAL (\S+)", str(error))
            if isinstance(error, pickle.UnpicklingError)
            else None
        )
        if found or "TorchScript" in str(error):
            what = found[1] if found else "TorchScript"
            raise FormatError(
                f"{path} holds pickled code ({what}), which samerun "
                "never runs. Save a state_dict instead."
            ) from error
        reason = re.split(r"\. |\n", str(error).rpartition("WeightsUnpickler error:")[2].strip())[0]
        raise FormatError(
            f"{path} is truncated or not a torch file: {reason or type(error).__name__}"
        ) from error


def as_leaf(leaf: object) -> object:
    """Give the name of a dtype or device, which checkpoints often hold."""
    return str(leaf) if isinstance(leaf, torch.dtype | torch.device) else leaf
