"""`diff --align` on correct and faulty ports. A fault multiplies one module's output.

Name cases on the command line to run only those. `--why` prints the reports that are wrong.
"""

import sys

import torch
from harness import scratch
from port_cases import CASES

import samerun

SIZES = {torch.float32: (0.001, 0.3), torch.bfloat16: (0.03,)}


def record(path, case, dtype=None, site=None, size=0.0):
    torch.manual_seed(0)
    made = case()
    model, program = (made.port.to(dtype), made.run_port) if dtype else made[:2]
    if site is not None:
        module = model.get_submodule(site)
        plain = module.forward
        module.forward = lambda *args, **named: plain(*args, **named) * (1 + size)
    with samerun.record(path, overwrite=True) as run, torch.no_grad():
        program(run.watch(model))
    return path, made.sites


def check(right, label, result):
    if not right and "--why" in sys.argv:
        print(f"  {label}: " + "\n    ".join(str(result).splitlines()[:4]), file=sys.stderr)
    return right


print(
    "| Port | Precision | Clean | Faults blamed rightly | Faults that pass |\n" + "|---" * 5 + "|"
)
with scratch() as folder:
    for case in [case for case in CASES if case.__name__ in sys.argv] or CASES:
        reference, sites = record(folder / "a", case)
        for dtype, sizes in SIZES.items():
            clean = samerun.compare(reference, record(folder / "b", case, dtype)[0], align=True)
            check(not clean.exit_status, f"clean {dtype}", clean)
            right = passed = 0
            for site, size in ((site, size) for site in sites for size in sizes):
                candidate, _ = record(folder / "b", case, dtype, site, size)
                result = samerun.compare(reference, candidate, align=True)
                found = bool(result.culprit and result.culprit.module in sites[site])
                right += check(found, f"{site} {size}", result)
                passed += not result.exit_status
            name, precision = case.__name__.replace("_", " "), str(dtype).removeprefix("torch.")
            faults = f"{right} of {len(sites) * len(sizes)}"
            print(f"| {name} | {precision} | {clean.verdict} | {faults} | {passed} |", flush=True)
