"""What the readers of other tools' files share."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from samerun.core.errors import FormatError

_LARGE_BYTES = 2**20


def read_foreign_json(path: Path) -> Any:
    """Read JSON as Python writes it, NaN included, in any of JSON's encodings."""
    content = path.read_bytes()
    if len(content) > _LARGE_BYTES:
        # Five times faster on numbers, but it reads only strict JSON.
        with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
            return msgspec.json.decode(content)
    try:
        return json.loads(content, object_pairs_hook=_without_repeats)
    except RecursionError as error:
        raise FormatError(f"{path} is nested too deeply") from error
    except ValueError as error:
        raise FormatError(f"{path} is not valid JSON: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} appears twice")
        found[key] = value
    return found


def beside(owner: Path, name: str) -> Path:
    """Return the file that `owner` names, which must be in its own folder."""
    if "/" in name or "\\" in name or "\0" in name or name in ("", ".", ".."):
        raise FormatError(f"{owner} names {name!r}, which lies outside its folder")
    if len(name.encode(errors="replace")) > 255 or not (owner.parent / name).is_file():
        raise FormatError(f"{owner} names {name!r}, which is missing")
    return owner.parent / name
