"""How often `explain` names the line of a one-line fault that stands among harmless refactors.

    python benchmarks/lines.py [float32 | autocast]... [MODEL]...

`autocast` trains in bfloat16. The scripts run in this process, which spares each of some hundred
runs the import of torch.
"""

import gc
import os
import runpy
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from line_cases import CASES, HEADER, LOOP

from samerun.recording.options import parse_options
from samerun.recording.processes import Exit
from samerun.recording.recording import Recording
from samerun.storage.opening import open_run
from samerun.workflows.commands import Recorded
from samerun.workflows.investigation import Investigation
from samerun.workflows.programs import Logbook, Program

PRECISIONS = ("float32", "autocast")
STEPS = 2


def program(side, source, folder):
    folder.mkdir()
    script = folder / "train.py"
    script.write_text(source)

    def record(path, *, variables, **options):
        began = time.monotonic()
        with Recording(path, parse_options(**options), False, None, None) as recording:
            recording.watch_everything()
            runpy.run_path(str(script))
        return Recorded(open_run(path), Exit(0), time.monotonic() - began)

    return Program(side, side, record, Logbook(folder, lambda line: None))


def edited(source, edits):
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def with_fault(source, refactors, fault):
    """Return the script with the fault and every refactor that leaves room for it, and its line."""
    for refactor in refactors:
        changed = edited(source, [refactor])
        source = changed if fault[0] in changed or fault[0] not in source else source
    return edited(source, [fault]), source[: source.index(fault[0])].count("\n") + 1


def trial(case, folder):
    source, counts = HEADER + case.source + LOOP, Counter()
    reference = program("reference", source, folder / "reference")

    def answer(text):
        counts["runs"] += 1
        candidate = program("candidate", text, folder / str(counts["runs"]))
        result = Investigation(reference, candidate, STEPS).answer()
        shutil.rmtree(candidate.logbook.folder)
        return result

    for edits in [*([one] for one in case.refactors), case.refactors]:
        verdict = answer(edited(source, edits)).verdict
        counts.update(["harmless", verdict])
        if verdict not in ("identical", "close"):
            print(f"  {verdict}: {[new for _, new in edits]}")
    for fault in case.faults:
        text, line = with_fault(source, case.refactors, fault)
        result = answer(text)
        lines = [one for one in getattr(result.culprit, "lines", ()) if one.side == "candidate"]
        hits = [one.line == line and one.file.endswith("train.py") for one in lines]
        counts.update(faults=1, first=any(hits[:1]), shown=any(hits))
        if not any(hits[:1]):
            print(f"  {fault[1]!r}: {result.verdict}, {[one.text for one in lines]}")
    return counts


def row(name, counts):
    print(
        f"{name}: of {counts['faults']} faults, {counts['first']} first and {counts['shown']} "
        f"shown; of {counts['harmless']} refactors, {counts['different']} different and "
        f"{counts['inconclusive']} inconclusive",
        flush=True,
    )


def main():
    torch.optim.SGD([torch.zeros(1)])  # which imports the compiler
    gc.freeze()  # each recording searches the heap once
    for precision in [word for word in sys.argv if word in PRECISIONS] or PRECISIONS:
        os.environ["PRECISION"], totals = precision, {}
        for name in [word for word in sys.argv if word in CASES] or CASES:
            with tempfile.TemporaryDirectory() as scratch:
                counts = trial(CASES[name], Path(scratch))
            row(f"{precision}, {name}", counts)
            group = "held out" if CASES[name].held_out else "tuned on"
            totals[group] = totals.get(group, Counter()) + counts
        for group, counts in totals.items():
            row(f"{precision}, all {group}", counts)


if __name__ == "__main__":
    main()
