"""The run folder's names and documents. docs/format.md describes them for other readers."""

import math
import os
import re
from pathlib import Path
from typing import Annotated

import msgspec

from samerun.adapters.ranks import MAX_RANKS
from samerun.core.entry import SAMPLE_ROWS, Count, Entry, FileName, Unobserved
from samerun.core.errors import FormatError, MissingError
from samerun.storage.documents import read_json, replacing

FORMAT_VERSION = 1
MANIFEST = "samerun.json"
START = "start.json"
SHARDED = "sharded.json"
ENDING = "end.json"
SETUP = "setup.json"
REPLAY = "replay.json"
RESUME = "resume.json"
COVERAGE = "coverage.json"
CHILDREN = "children"
RANK_FOLDER = re.compile(r"rank-(\d{1,9})")
PART_FILE = re.compile(r"(\d{8,18})-step(\d{1,18})-(\d{1,9})\.json")
PART_ENTRIES = 20_000
MAX_ELEMENTS = 2**48
_HEX = re.compile(r"-?0x[0-9a-f]+")


class Manifest(msgspec.Struct):
    """Says what a folder is. It has no checksum, so that any version can read the version."""

    format_version: int
    kind: str = ""


class Part(msgspec.Struct, omit_defaults=True):
    """Up to `PART_ENTRIES` entries of one step."""

    entries: list[Entry]
    files: dict[FileName, Count]
    """The size of every file that the entries use."""
    sketches: FileName | None = None
    unobserved: list[Unobserved] = []
    ends_step: bool = False
    newer: list[Entry] = []
    """The entries that early releases could not record, and so pass over."""


class Start(msgspec.Struct, frozen=True):
    """Which job a rank's folder is from. A single process writes none."""

    world_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)] = 1
    launch: str = ""
    generation: Count = 0
    time: float = 0.0


class Ending(msgspec.Struct, omit_defaults=True):
    """Written last. `cut_short` is the reason where the program did not finish cleanly."""

    parts: Count
    cut_short: str | None = None
    never_called: list[str] = []
    has_setup: bool = False
    command: list[str] = []
    """What followed `samerun record` and its options, if that made the run."""
    time: float = 0.0
    """Set by the ranks of a job, to be held against their `Start`."""
    has_coverage: bool = False


def flaw_of(entry: Entry) -> str | None:
    """Say what is wrong with a stored entry whose fields each have the right type."""
    if (entry.model is None) != (entry.module is None):
        return "has a model without a module, or the reverse"
    if entry.dtype is None:
        if (
            entry.digest
            or entry.file
            or entry.inline is not None
            or not (entry.constant or entry.gap is not None)
        ):
            return "is neither a tensor, a constant nor a gap"
        kind, text = entry.constant or ("", "")
        return "is not a number" if kind == "int" and not _HEX.fullmatch(text) else None
    if entry.digest is None or entry.constant or entry.gap is not None:
        return "is a tensor without a digest"
    if entry.kind == "optimizer_state" and not (
        len(entry.shape) == 2 and entry.shape[0] == len(SAMPLE_ROWS) + len(entry.labels) - 1 > 2
    ):
        return "does not have a row for each label"
    if entry.size > MAX_ELEMENTS or (entry.shard and math.prod(entry.shard.shape) > MAX_ELEMENTS):
        return f"claims more than {MAX_ELEMENTS:,} elements"
    return None


def part_name(number: int, step: int, index: int) -> str:
    """Name the `number`th part of a rank, which is the `index`th of its step."""
    return f"{number:08d}-step{step}-{index}.json"


def check_manifest(folder: Path, kind: str) -> None:
    """Raise unless `folder` is a samerun folder of this kind and a readable version."""
    if not folder.exists():
        raise MissingError(f"{folder} does not exist")
    if not (folder / MANIFEST).is_file():
        raise FormatError(f"{folder} is not a samerun {kind}: it has no {MANIFEST}")
    manifest = read_json(folder / MANIFEST, Manifest)
    if manifest.format_version > FORMAT_VERSION:
        raise FormatError(
            f"{folder} was written in format {manifest.format_version}; "
            f"this samerun reads format {FORMAT_VERSION}. Upgrade samerun."
        )
    if manifest.format_version < 1 or manifest.kind != kind:
        raise FormatError(f"{folder} is not a samerun {kind}: its {MANIFEST} says otherwise")


def write_manifest(folder: Path, kind: str) -> None:
    """Mark `folder` as samerun's."""
    with replacing(folder / MANIFEST) as temporary:
        temporary.write_bytes(msgspec.json.encode(Manifest(FORMAT_VERSION, kind)) + b"\n")


def rank_folders(folder: Path) -> dict[int, Path]:
    """Return the folder of each rank that has one, in order."""
    matches = filter(None, map(RANK_FOLDER.fullmatch, os.listdir(folder)))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches))
