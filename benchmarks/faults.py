"""Rounding or bug: clean and faulty training runs under the default tolerance, with no replay.

Every run differs from its reference by harmless changes, and a faulty one by a planted fault too.
Name models or precisions on the command line to run only those. `--digests` records digests, and
`--why` prints the report of each case that goes wrong.
"""

import sys
from collections import Counter, defaultdict

import torch
from fault_cases import CASES, FITTED, MODULE_FAULTS, PRECISIONS, train
from harness import scratch

import samerun

HARMLESS = ("kernels", "sums", "kernels sums")
IN_HALF = [("scale", 0.01), ("token", 0.1), ("backward", 0.05)]
IN_SINGLE = [(fault, 0.001) for fault in MODULE_FAULTS]
OF_OPTIMIZER = [("rate", 0.1), ("decay", 1.0), ("clip", 0.1)]
LEVEL = {"level": "digest"} if "--digests" in sys.argv else {}


def rejected_by_assert_close(reference, candidate):
    """Whether it rejects a module's output in the first step, at its tolerance for that dtype."""
    ours, theirs = (
        {
            (e.name, e.call): e
            for e in next(samerun.load(run).iter_steps())[2].entries
            if e.kind == "output"
        }
        for run in (reference, candidate)
    )
    for key in [key for key, e in ours.items() if "float" in (e.dtype or "") and e.full]:
        dtype = getattr(torch, ours[key].dtype)
        try:
            torch.testing.assert_close(
                *(torch.tensor(side[key].array().astype("f4")).to(dtype) for side in (theirs, ours))
            )
        except (AssertionError, KeyError):
            return True
    return False


def is_right(result, name, fault):
    culprit = result.culprit
    if culprit is None:
        return False
    if fault in MODULE_FAULTS:
        cause = "backward" if fault == "backward" else "forward"
        return (culprit.step, culprit.module, culprit.cause) == (0, CASES[name].site, cause)
    reason = "gradient" if fault == "clip" else "settings"
    return (culprit.step, culprit.cause, culprit.reason) == (1, "update", reason)


def why(label, result):
    if "--why" in sys.argv:
        lines = str(result).splitlines()[:3]
        print(f"  {label}: " + "\n    ".join(lines), file=sys.stderr, flush=True)


def measure(folder, name, precision):
    tally, large = Counter(), CASES[name].pretrained

    def run(path, steps, **options):
        return train(folder / path, name, precision, steps, **options, **LEVEL)

    for adam in (True,) if large else (True, False):
        steps = 6 if large else 30
        harmless = "kernels sums" if adam else "sums"
        reference = run("a", steps, adam=adam)
        candidate = run("b", steps, adam=adam, harmless=harmless)
        helped = alone = samerun.compare(reference, candidate)
        if alone.exit_status:
            noise = run("n", steps, adam=adam, dither=True)
            helped = samerun.compare(reference, candidate, noise=noise)
        cleared = helped.exit_status == 0 or (helped.horizon and helped.horizon.finding.step > 5)
        tally.update(
            clean=1,
            alarms="different" in (alone.verdict, helped.verdict),
            cleared=bool(cleared),
            peer_alarms=rejected_by_assert_close(reference, candidate),
        )
        if not cleared or "different" in (alone.verdict, helped.verdict):
            why(f"clean, {harmless}, adam={adam}", alone if alone.exit_status == 1 else helped)
        reference = run("a", 1, adam=adam)
        faults = (IN_SINGLE if precision == "fp32" else IN_HALF) + OF_OPTIMIZER
        for number, (fault, size) in enumerate(faults):
            harmless = HARMLESS[(number + adam) % len(HARMLESS)]
            candidate = run("b", 1, adam=adam, harmless=harmless, fault=fault, size=size)
            result = samerun.compare(reference, candidate)
            right = is_right(result, name, fault)
            tally.update(faults=1, right=right, passed=result.exit_status == 0)
            if not right:
                why(f"{fault} {size}, {harmless}, adam={adam}", result)
    return tally


def row(label, precision, tally):
    t = {name: int(count) for name, count in tally.items()}
    cells = [
        f"{t['alarms']} of {t['clean']}", f"{t['cleared']} of {t['clean']}",
        f"{t['right']} of {t['faults']}", t["passed"], f"{t['peer_alarms']} of {t['clean']}",
    ]  # fmt: skip
    print(f"| {label} | {precision} | " + " | ".join(map(str, cells)) + " |", flush=True)


def chosen(names):
    return [name for name in names if name in sys.argv] or names


print(
    "| Model | Precision | Clean: `different` | Clean: cleared through step 5 | Faults blamed "
    "rightly | Faults that pass | Clean: `assert_close` rejects |\n" + "|---" * 7 + "|"
)
totals = defaultdict(Counter)
with scratch() as folder:
    for name in chosen(CASES):
        for precision in chosen(PRECISIONS):
            row(name, precision, tally := measure(folder, name, precision))
            totals["Fitted" if name in FITTED else "Held out", precision] += tally
for (group, precision), tally in totals.items():
    row(group, precision, tally)
