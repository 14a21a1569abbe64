"""One module's call as a case that can be attached to a bug report."""

import json
import shutil
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from samerun.core.dtypes import Array
from samerun.core.entry import Entry
from samerun.core.errors import OccupiedError, UsageError
from samerun.core.run import Run
from samerun.storage.tensor_files import write_tensors

_SCRIPT = Path(__file__).parents[2] / "adapters" / "torch" / "isolated.py"


def write_case(
    run: Run, model: str, module: str, step: int | None, call: int, folder: Path,
    rank: int | None = None,
) -> None:  # fmt: skip
    """Write `tensors.safetensors`, `case.json` and `run.py` into an empty folder."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise OccupiedError(f"{folder} is not an empty folder")
    entries, prefix = _entries(run, model, module, step, call, rank), f"{module}." if module else ""
    tensors: dict[str, Array] = {}
    constants: dict[str, Any] = {}
    for entry in entries:
        key = ("weight." if entry.kind == "parameter" else "") + entry.name.removeprefix(prefix)
        if entry.dtype is None or (entry.kind == "input" and not entry.shape):
            constants[key] = entry.array().item()
        else:
            tensors[key] = entry.array()
    table = next((t for t in run.setup.tables if t.id == f"{model}.{module}".rstrip(".")), None)
    case = {
        "module": module,
        "step": entries[0].step,
        "class": table and table.type,
        "settings": {**table.attributes, **table.arguments} if table else {},
        "constants": constants,
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder / "tensors.safetensors", tensors)
    (folder / "case.json").write_text(json.dumps(case, indent=2) + "\n", encoding="ascii")
    shutil.copyfile(_SCRIPT, folder / "run.py")


def _entries(
    run: Run, model: str, module: str, step: int | None, call: int, rank: int | None
) -> list[Entry]:
    digests_at = None
    for number, own_rank in sorted((n, r) for r, numbers in run.steps.items() for n in numbers):
        if step not in (None, number) or rank not in (None, own_rank):
            continue
        own = [entry for entry in run.read_step(own_rank, number).entries if entry.model == model]
        boundary = [
            e for e in own if e.kind in ("input", "output") and (e.module, e.call) == (module, call)
        ]
        weights = [
            replace(e, name=name)
            for e in own
            for name in (e.name, *e.tied)
            if e.kind == "parameter" and (not module or name.startswith(f"{module}."))
        ]
        if boundary and all(entry.full for entry in boundary + weights):
            return boundary + weights
        digests_at = number if boundary and digests_at is None else digests_at
    if digests_at is not None:
        raise UsageError(
            f"{run.path} holds only digests of {module}. Record it with --steps {digests_at}."
        )
    raise UsageError(
        f"{run.path} has no such call of the module {module!r} of {model}; see samerun show"
    )
