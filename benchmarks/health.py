"""`samerun health`: false alarms on healthy trainings, planted faults, and speed.

Name `healthy`, `faults` or `speed` on the command line to run only that part.
"""

import resource
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import torch
from harness import report, scratch
from health_cases import CASES, FAULTS, HEALTHY, HEALTHY_HELD_OUT, Training, train
from torch import nn

import samerun
from samerun.storage import layout
from samerun.storage.documents import read_document, write_document

FITTED = "Llama", "residual network", "mixture of experts", "GPT-NeoX", "BERT", "OPT"
HELD_OUT = "GRU", "Phi", "ELECTRA"


def healthy(folder):
    for group, trainings in (("fitted", HEALTHY), ("held-out", HEALTHY_HELD_OUT)):
        alarms = 0
        for name, training in trainings.items():
            result = samerun.health(train(folder / "run", training))
            alarms += result.exit_status != 0
            found = Counter(f"{s.severity} {s.kind}/{s.reason}" for s in result.symptoms)
            print(f"  {name}: {result.skipped_steps} steps skipped, {dict(found) or 'no symptom'}")
        report(f"false alarms in {len(trainings)} {group} trainings", alarms, "", at_most=0)


def is_right(result, fault, site):
    """The first symptom must be the planted one. A cut also starves all that only feeds it."""
    leading = result.faults or result.symptoms
    if fault.kind == "spike":
        leading = [s for s in result.symptoms if s.kind == "spike" or s.severity == "fault"]
    elif fault.kind == "no_gradient" and all(s.kind == fault.kind for s in result.faults):
        leading = result.faults[-1:]
    return any(
        (s.kind, s.phase, s.step, s.module) == (fault.kind, fault.phase, fault.step, site)
        and (s.severity == "fault" or s.kind == "spike")
        for s in leading[:1]
    )


def faults(folder):
    for group, models in (("held-out", HELD_OUT), ("fitted", FITTED)):
        right = 0
        for model in models:
            for name, fault in FAULTS.items():
                training = replace(Training(model, 6), **fault.training)
                result = samerun.health(train(folder / "run", training, fault))
                right += (found := is_right(result, fault, CASES[model].site))
                if not found:
                    print(f"  missed in {model}: {name}. {str(result).splitlines()[0]}")
        total = len(models) * len(FAULTS)
        what = f"right step and module: {right} of {total} faults in {group} models"
        report(what, 100 * right / total, "%", at_least=95)


def cost(*words):
    """Return the CPU seconds and the peak memory, in MB, of a command in a fresh process."""
    # A child's peak starts at that of the process which forks it, so a small one does.
    program = (
        "import resource, subprocess, sys\n"
        "subprocess.run([sys.executable, '-m', 'samerun', *sys.argv[1:]], check=True)\n"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN)\n"
        "print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)"
    )
    done = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, check=True)
    return [float(word) for word in done.stdout.split()[-2:]]


def repeat_steps(home, steps):
    """Lengthen a run by copying its steps, which reads the same and takes no time to record."""
    parts = [path.read_bytes() for path in sorted((home / "steps").iterdir())[:50]]
    for path in (home / "steps").iterdir():
        path.unlink()
    for step in range(steps):
        (home / "steps" / layout.part_name(step, step, 0)).write_bytes(parts[step % len(parts)])
    ending = read_document(home / layout.ENDING, layout.Ending)
    ending.parts = steps
    write_document(home / layout.ENDING, ending)


def speed(folder):
    torch.manual_seed(0)
    layers = [m for _ in range(2) for m in (nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU())]
    model = nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters())
    with samerun.record(path := folder / "long", level="digest") as run:
        run.watch(model)
        for _ in range(51):
            x = torch.randn(16, 32)
            (model(x) - x.flip(1)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            samerun.step()
    repeat_steps(path / "rank-0", 10_000)
    seconds, memory = cost("health", path)
    # `compare` alone, since `samerun diff` also looks for a fault that both runs share.
    start = resource.getrusage(resource.RUSAGE_SELF)
    assert samerun.compare(path, path).verdict == "identical"
    end = resource.getrusage(resource.RUSAGE_SELF)
    diff = end.ru_utime + end.ru_stime - start.ru_utime - start.ru_stime
    report("health of 10,000 steps of digests, CPU time", seconds, "s")
    report("  over that of comparing the run with itself", seconds / diff, at_most=1)
    report("  peak memory", memory, "MB", at_most=500)


with scratch() as folder:
    for part in (healthy, faults, speed):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part(folder)
