"""Opening whatever a path holds."""

import os
from contextlib import suppress
from pathlib import Path

from samerun.core.dtypes import by_name
from samerun.core.errors import FormatError, MissingError
from samerun.core.run import Run
from samerun.storage import layout
from samerun.storage.children import open_with_children
from samerun.storage.documents import read_json
from samerun.storage.foreign import weights
from samerun.storage.run_folder import RunFolder

RunLike = str | os.PathLike[str] | Run


def is_recorded(path: str | os.PathLike[str]) -> bool:
    """Whether a path holds a run that samerun recorded. No other file has digests."""
    manifest = Path(path, layout.MANIFEST)
    return manifest.is_file() and read_json(manifest, layout.Manifest).kind == "run"


def open_run(path: RunLike) -> Run:
    """Open a run, a checkpoint, a TensorDumper folder or a file of tensors, without reading its
    data."""
    if isinstance(path, Run):
        return path
    path = Path(path)
    if not path.exists():
        raise MissingError(f"{path} does not exist")
    if is_recorded(path):
        return open_with_children(path)
    if path.is_file() and weights.is_safetensors(path):
        return weights.read_safetensors(path)
    return _open_other(path)


def _open_other(path: Path) -> Run:
    """These readers are slow to import, and most diffs need none of them."""
    from samerun.storage.checkpoints import folder as checkpoints
    from samerun.storage.checkpoints.as_run import CheckpointRun
    from samerun.storage.foreign import dumps, folders, formats
    from samerun.storage.foreign.distributed import METADATA

    if path.is_dir():
        if (path / layout.MANIFEST).exists():
            kind = read_json(path / layout.MANIFEST, layout.Manifest).kind
            return CheckpointRun(path) if kind == checkpoints.KIND else open_with_children(path)
        if found := dumps.find_dumps(path):
            return dumps.DumpFolder(path, found)
        return folders.read_folder(path) or RunFolder(path)
    if checkpoints.SAVE_FILE.fullmatch(path.name):
        return CheckpointRun(path)
    if not path.is_file():
        raise FormatError(f"{path} is neither a file nor a folder")
    if path.suffix.lower() == ".json":
        return folders.read_shard_index(path)
    if METADATA.fullmatch(path.name):
        return open_run(path.parent)
    return formats.read_file(path)


def load(path: str | os.PathLike[str]) -> Run:
    """Open a run, or a file of tensors, and list its entries. `Entry.array` reads a tensor.

    Args:
        path: A run, a checkpoint, a TensorDumper folder, a safetensors, NumPy, torch or pickle
            file, or a folder of such files.

    Example:
        >>> import numpy as np
        >>> np.savez("weights.npz", bias=np.zeros(3))
        >>> [(entry.name, entry.shape) for entry in samerun.load("weights.npz").entries]
        [('bias', (3,))]
    """
    run = open_run(path)
    _ = run.entries, [run.setup_of(rank).roots for rank in run.steps]
    for name in {entry.dtype for entry in run.entries if entry.dtype}:
        with suppress(FormatError):
            by_name(name)  # so that NumPy knows a name such as bfloat16
    return run
