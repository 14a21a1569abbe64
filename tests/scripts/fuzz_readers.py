"""Damage sample files at random, and read them under a cap on memory and time.

Usage: fuzz_readers.py READER SAMPLES COUNT. Each file or folder in SAMPLES is a sample. Anything
but a result or a one-line `SamerunError` fails, and so does any sign that a file's code has run.
It prints how many inputs were refused, how many opened, and the most CPU seconds that one took.
"""

import copy
import io
import pickletools
import random
import resource
import shutil
import signal
import sys
import time
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import yaml

import samerun
from samerun.components import graph_runs

MEMORY_BYTES, CPU_SECONDS = 2**30, 20
READER, SAMPLES, COUNT = sys.argv[1], sorted(Path(sys.argv[2]).iterdir()), int(sys.argv[3])
SIGNS_OF_CODE = ("os.system", "os.exec", "os.posix_spawn", "subprocess.Popen", "pickle.find_class")
OPCODES = [opcode.code.encode("latin-1") for opcode in pickletools.opcodes]
PICKLED = [
    *(b"N", b"K\0", b"J\xff\xff\xff\xff", b"J\xff\xff\xff\x7f", b"\x8a\x08" + b"\x3f" * 8, b")"),
    *(b"]", b"}", b"G\x7f\xf8" + bytes(6), b"X\0\0\0\0", b"h\0", b"h\3", b"2\x86" * 40),
    *(b"\x85" * 5000, b"cos\nsystem\n", b"cthis\ns\n", b"cos\nsystem\nX\4\0\0\0true\x85R"),
]
ODD = [None, True, -1, 0, 2, 2**70, 0.5, float("nan"), "", "x", "*", "(", "\0", "a\nb", "../x"]
ODD += ["{0}", "\\9", "9" * 5000, "(a+)+$", [], {}, [[]], [None], [0, 0], {"x": None}, {1: 2}]
TEXT = [b"\n", b": ", b"- ", b"\t", b"&a ", b"*a", b"<<: ", b"[" * 3000, b"\xff", b"? [a]\n: "]
TEXT += [b"!!python/object/apply:os.system [true]", b"!!binary ", b"2020-13-45", b"\n---\n"]
TEXT += [b"!!int ", b"!!timestamp ", b"!!bool ", b"!!set ", b"!!float ", b'"\\ud800"']
ran = []


def with_bytes_changed(content, chance, insertions):
    at, length = chance.randrange(len(content) + 1), chance.choice([0, 1, 1, 1, 4, 30])
    new = chance.choice([b"", chance.randbytes(length), b"\xff" * length])
    new = chance.choice(insertions) if chance.random() < 0.4 else new
    return content[:at] if chance.random() < 0.05 else content[:at] + new + content[at + length :]


def with_opcode_changed(content, chance):
    """Swap whole opcodes, so that the pickle mostly still parses and its meaning is tried."""
    starts = [at for _, _, at in pickletools.genops(content)]
    pieces = [content[a:b] for a, b in zip(starts, [*starts[1:], len(content)], strict=True)]
    pushing = [n for n, piece in enumerate(pieces) if piece[:1] in b"KMJGXUNchj)\x88\x89\x8c"]
    for _ in range(chance.choice([1, 1, 2, 4])):
        new = chance.choice(PICKLED) if chance.random() < 0.5 else pieces[chance.choice(pushing)]
        pieces[chance.choice(pushing)] = new
    return b"".join(pieces)


def damaged_pickle(content, chance):
    how = chance.random()
    if content.startswith(b"PK") and how < 0.85:
        out = io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(out, "w") as new:
            for name in old.namelist():
                member = old.read(name)
                changed = name.endswith((".pkl", ".npy"))
                new.writestr(name, damaged_pickle(member, chance) if changed else member)
        return out.getvalue()
    if content.startswith(b"\x80") and content.endswith(b".") and how < 0.75:
        return with_opcode_changed(content, chance)
    return with_bytes_changed(content, chance, OPCODES + PICKLED)


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def damaged_yaml(content, chance):
    if chance.random() < 0.3:
        return with_bytes_changed(content, chance, TEXT)
    root = [yaml.load(content, yaml.CSafeLoader)]
    for _ in range(chance.choice([1, 1, 2, 3])):
        (holder, key), (other, other_key) = (chance.choice(list(places(root))) for _ in "ab")
        change = chance.choice(["odd", "odd", "borrow", "drop", "rename"])
        if change == "drop" and holder is not root:
            del holder[key]
        elif change == "rename" and isinstance(holder, dict):
            holder[chance.choice([other_key, *ODD[:15]])] = holder.pop(key)
        else:
            holder[key] = copy.deepcopy(chance.choice(ODD) if change == "odd" else other[other_key])
    return yaml.dump(root[0], Dumper=yaml.CSafeDumper, sort_keys=False).encode()


def read_checkpoint(path, sample):
    for entry in samerun.load(path).entries:
        entry.full and entry.size < 2**20 and entry.array()
    str(samerun.compare(sample, path))


def read_component(path, _):
    made = samerun.load_component(path)
    made.to_yaml()
    graph_runs.containers_in(graph_runs.resolved(made.build()))  # all that comes before running


def read_alignment(path, _):
    str(samerun.compare("reference", "candidate", rename=path))


def too_slow(*_):
    raise TimeoutError


def audit(event, arguments):
    if event in SIGNS_OF_CODE or (event == "import" and arguments[0] in ("this", "torch")):
        ran.append((event, arguments[0]))


damage = damaged_pickle if READER == "checkpoint" else damaged_yaml
read, outcomes, slowest = globals()[f"read_{READER}"], Counter(), 0
for sample in SAMPLES:
    read(sample, sample)
warnings.simplefilter("error")
warnings.simplefilter("ignore", samerun.SamerunWarning)
sys.addaudithook(audit)
signal.signal(signal.SIGPROF, too_slow)
in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (in_use + MEMORY_BYTES,) * 2)
for seed in range(COUNT):
    chance = random.Random(seed)
    sample = chance.choice(SAMPLES)
    target = path = Path(f"damaged-{sample.name}")
    if sample.is_dir():
        shutil.copytree(sample, path, dirs_exist_ok=True)
        target = path / chance.choice(sorted(sample.iterdir())).name
    original = (sample / target.name if sample.is_dir() else sample).read_bytes()
    changed = with_bytes_changed if target.suffix == ".distcp" else lambda c, r, _: damage(c, r)
    target.write_bytes(changed(original, chance, PICKLED))
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    began = time.process_time()
    try:
        read(path, sample)
        outcomes["opened"] += 1
    except samerun.SamerunError as error:
        assert "\n" not in str(error) and len(str(error)) < 1000, (seed, str(error)[:2000])
        outcomes["refused"] += 1
    except BaseException as error:
        error.add_note(f"with seed {seed}, in {target.absolute()}")
        raise
    assert not ran, (seed, ran)
    slowest = max(slowest, time.process_time() - began)
print(outcomes["refused"], outcomes["opened"], f"{slowest:.2f}")
