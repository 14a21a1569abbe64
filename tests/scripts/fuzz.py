"""Damage a stored run or checkpoint in many ways, and use it, under a cap on memory and time.

Usage: fuzz.py FOLDER EXAMPLES, where the folder `saved` is made here.
 Anything but a result or a `SamerunError` fails.
"""

import json
import resource
import shutil
import signal
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import xxhash
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

import samerun
from samerun.core.globs import Globs
from samerun.core.protocols import Site
from samerun.report.diff.page import render_diff_page
from samerun.report.run.listing import render_listing
from samerun.report.run.overview import overview

MEMORY_BYTES, CPU_SECONDS = 2**30, 20
ORIGINAL, DAMAGED = Path(sys.argv[1]), Path("damaged")


@samerun.traceable
class Tally:
    def __init__(self, n):
        self.seen, self.where = {n, "a", b"b", 2**70}, Path(str(n))


def state(n):
    nest = {"a": np.full(3, n), "b": [1j, (n, float("inf"))], "c": np.float32(n)}
    return {"nest": nest, "random": np.random.default_rng(n), "tally": Tally(n)}


if ORIGINAL.name == "saved":
    samerun.Checkpoint(ORIGINAL, **state(1)).save(1)
FILES = sorted(
    p.relative_to(ORIGINAL) for p in ORIGINAL.rglob("*") if p.is_file() and p.stat().st_size
)
DOCUMENTS = [path for path in FILES if path.suffix == ".json"]
DEEP = {"@list": "[" * 100_000 + "]" * 100_000, "@dict": '{"a":' * 900 + "1" + "}" * 900}
DEEP["@state"] = '["list",[[null,' * 250 + "1" + "]]]" * 250
ODD = [
    *(None, True, -1, 0, 1, 3, 2**31, 2**40, 2**62, 2**70, 0.5, -1e308, 1e308, "", "x", "../../x"),
    *(
        "object",
        "float64",
        "int8",
        "bool",
        "<U999999999",
        "complex64",
        "tensor",
        "value",
        "gradient",
    ),
    *(
        [],
        {},
        [[]],
        [0],
        [2**40],
        [2**31, 2**31],
        [0, 2**62],
        [1] * 64,
        ["int", "z"],
        {"$ref": "model"},
    ),
    *("int", "dict", "frame", "module", "generator", "variables", "path", "enum", "bytes", *DEEP),
]
outcomes = Counter()


def places(value):
    """Yield each container in a document with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)):
        # The states of the random generators are thousands of numbers alike.
        if not (isinstance(key, int) and key > 40):
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])


def rewritten(text, random):
    root = [json.loads(text)]
    holder, key = random.choice(list(places(root)))
    change = random.choice(["odd"] * 6 + ["drop", "repeat", "borrow"])
    if change == "drop" and holder is not root:
        del holder[key]
    elif change == "repeat" and isinstance(holder, list):
        holder.append(holder[key])
    elif change == "borrow":
        other, other_key = random.choice(list(places(root)))
        holder[key] = json.loads(json.dumps(other[other_key]))
    else:
        holder[key] = random.choice(ODD)
    note(f"{change} at {key!r} in {str(holder)[:400]}")
    text = json.dumps(root[0])
    for name, deep in DEEP.items():
        text = text.replace(f'"{name}"', deep)
    return text.encode()


def damage(random):
    """Return whether the damage is to data that a diff rests on, and must show."""
    path = DAMAGED / random.choice(
        FILES + DOCUMENTS * 3 + [p for p in DOCUMENTS if "step" in p.name] * 6
    )
    content, how = path.read_bytes(), random.choice(["cut", "flip", "remove", *["rewrite"] * 7])
    note(f"{how} {path}")
    if how == "remove":
        path.unlink()
    elif how == "cut":
        path.write_bytes(content[: random.randrange(len(content) - 1)])
    elif how == "flip":
        at = random.randrange(len(content))
        path.write_bytes(
            content[:at] + bytes([content[at] ^ 1 << random.randrange(8)]) + content[at + 1 :]
        )
    elif path.suffix == ".safetensors":
        end = 8 + int.from_bytes(content[:8], "little")
        header = rewritten(content[8:end], random)
        length = random.choice([len(header)] * 5 + [2**63])
        path.write_bytes(length.to_bytes(8, "little") + header + content[end:])
    elif path.name == "samerun.json":
        path.write_bytes(rewritten(content, random))
    else:
        body = rewritten(json.dumps(json.loads(content)["body"]), random)
        path.write_bytes(
            b'{"checksum":"%s","body":%s}' % (xxhash.xxh3_64_hexdigest(body).encode(), body)
        )
    return how == "cut" and path.stem not in ("samerun", "sharded", "setup")


def read():
    run = samerun.load(DAMAGED)
    list(render_listing(run, None, Globs(None)))
    return [entry.array() for entry in run.entries if entry.full]


def compare(other, page=False, **options):
    for pair in ((other, DAMAGED), (DAMAGED, other)):
        comparison = samerun.compare(*pair, **options)
        str(comparison), comparison.to_json(), samerun.render_markdown(comparison)
    if page:
        render_diff_page(comparison)
    return comparison.verdict


def restore():
    members = {"ranks-checkpoint": {"own": {}}, "saved": state(0)}.get(ORIGINAL.name, {})
    return samerun.Checkpoint(DAMAGED, **members).restore()


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(sys.argv[2]),
    suppress_health_check=list(HealthCheck),
    phases=["generate"],
)
@given(st.randoms(use_true_random=True))
def only_clean_refusals(random):
    shutil.rmtree(DAMAGED, ignore_errors=True)
    shutil.copytree(ORIGINAL, DAMAGED)
    must_show = damage(random)
    uses = [
        read,
        lambda: compare(ORIGINAL),
        lambda: compare("other", page=random.random() < 0.05, gather=True),
        lambda: str(samerun.compare_ranks(DAMAGED)),
        lambda: overview(samerun.load(DAMAGED)) if random.random() < 0.3 else None,
        restore,
    ]
    for use in uses:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            result = use()
        except samerun.SamerunError as error:
            assert "\n" not in str(error)
            outcomes["refused"] += 1
        else:
            assert not (must_show and use is uses[1] and result == "identical")
            outcomes["opened"] += 1


def too_slow(*_):
    raise TimeoutError


# Each hash of the damaged run is unlike this one's, so that the tensors are read.
with samerun.record("other", overwrite=True) as run:
    for _, rank, step in samerun.load(ORIGINAL).iter_steps():
        for entry in step.entries if rank == 0 else ():
            site = Site(entry.model, entry.module, entry.module_type, entry.caller, entry.buffer)
            value = entry.dtype and np.full((entry.shard or entry).shape, 7, entry.dtype)
            run.sink.add(entry.kind, site, entry.name, value)
        samerun.step()

warnings.simplefilter("error")
warnings.simplefilter("ignore", samerun.SamerunWarning)
signal.signal(signal.SIGPROF, too_slow)
in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (in_use + MEMORY_BYTES,) * 2)
resource.setrlimit(resource.RLIMIT_FSIZE, (MEMORY_BYTES,) * 2)
only_clean_refusals()
print(outcomes["refused"], outcomes["opened"])
