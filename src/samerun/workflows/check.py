"""Running a script twice to see whether it is deterministic, and finding out why if it is not."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from samerun.comparison.compare import compare
from samerun.core.errors import SamerunError
from samerun.recording.seeding import GENERATORS, VARIABLE
from samerun.storage.new_run import check_vacant

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_HASH_SEEDS = 5
"""How many are tried. Two seeds put a set of two in the same order half of the time."""
CAUSES = {
    "torch": "torch's generator is not seeded. Call torch.manual_seed before the first draw",
    "numpy": "a NumPy generator is not seeded. Call numpy.random.seed, or give default_rng a seed",
    "random": "Python's random module is not seeded. Call random.seed",
    "hash": "the order of a set of strings changes from run to run. Sort it, or set PYTHONHASHSEED",
    "threads": "threads add up in another order from run to run. OMP_NUM_THREADS=1 stops it",
}
NO_CAUSE = {
    True: "With fixed seeds, hash order and one thread it still differs. Look for the clock, the "
    "order of files, a generator that seeds itself, or a kernel that is not deterministic.",
    False: "With fixed seeds, hash order and one thread the runs agree, but no single one of those "
    "brought the difference back. It may show only now and then.",
}
"""What to say where no cause is confirmed, by whether the runs differ with all held still."""

Recorder = Callable[[Path, Mapping[str, str]], Path]
"""Records the program into a folder, with some more environment variables."""


def script_recorder(arguments: Sequence[str]) -> Recorder:
    """Return a recorder that runs `samerun record` with these arguments."""

    def record(run: Path, variables: Mapping[str, str]) -> Path:
        command = [sys.executable, "-m", "samerun", "record", "-o", str(run), "--alone", *arguments]
        # The script's own output goes to stderr, so that stdout holds the answer alone.
        output = subprocess.DEVNULL if variables else 2
        environment = {**os.environ, **variables}
        if status := subprocess.call(
            command, stdin=subprocess.DEVNULL, stdout=output, env=environment
        ):
            raise SamerunError(f"the {run.name} run of the script failed with exit status {status}")
        return run

    return record


def record_twice(record: Recorder, folder: Path) -> list[Path]:
    """Record into `folder/first` and `folder/second`."""
    runs = [folder / "first", folder / "second"]
    for run in runs:
        check_vacant(run, overwrite=False)
    return [record(run, {}) for run in runs]


def held_still() -> dict[str, str]:
    """Return the environment variables that fix the seeds, the hash order and the threads."""
    hash_seed = os.environ.get("PYTHONHASHSEED", "random").replace("random", "0")
    return {
        **_ONE_THREAD,
        "PYTHONHASHSEED": hash_seed,
        VARIABLE: _text(dict.fromkeys(GENERATORS, 0)),
    }


def confirmed_causes(
    record: Recorder, ignore: Iterable[str], announce: Callable[[str], None]
) -> list[str] | None:
    """Return the keys of `CAUSES` that make a program differ from itself.

    The program is first run with every cause held still. A cause is confirmed if letting it alone
    go brings a difference back. Return None if the runs differ even so.
    """

    def agree(*variants: Mapping[str, str], keep: Path | None = None) -> bool:
        with tempfile.TemporaryDirectory(prefix="samerun-") as scratch:
            runs = (record(Path(scratch, f"trial-{n}"), v) for n, v in enumerate(variants))
            first = keep or next(runs)
            return all(
                compare(first, r, exact=True, ignore=ignore, first=True).verdict != "different"
                for r in runs
            )

    seeds = dict.fromkeys(GENERATORS, 0)
    hash_seed = os.environ.get("PYTHONHASHSEED", "random")
    still = held_still()

    def let_go(causes: Sequence[str]) -> Iterator[Mapping[str, str]]:
        moved = {**still, VARIABLE: _text({name: int(name in causes) for name in seeds})}
        if "hash" not in causes:
            yield moved
        else:
            yield from ({**moved, "PYTHONHASHSEED": str(n + 1)} for n in range(_HASH_SEEDS))

    with tempfile.TemporaryDirectory(prefix="samerun-") as scratch:
        announce("Running twice more, with fixed seeds, a fixed hash order and one thread")
        held = record(Path(scratch, "steady"), still)
        if not agree(still, keep=held):
            return None
        announce("Those agree. Letting the generators go")
        found = []
        if not agree(*let_go(GENERATORS), keep=held):
            found = [name for name in GENERATORS if not agree(*let_go([name]), keep=held)]
        if hash_seed == "random":
            announce("Letting the hash order go")
            found += ["hash"] * (not agree(*let_go(["hash"]), keep=held))
        if not found:
            announce("Letting the threads go")
            threaded = {name: value for name, value in still.items() if name not in _ONE_THREAD}
            found += ["threads"] * (not agree(threaded, threaded, threaded))
    return found


def _text(seeds: Mapping[str, int]) -> str:
    return ",".join(f"{name}={seed}" for name, seed in seeds.items())
