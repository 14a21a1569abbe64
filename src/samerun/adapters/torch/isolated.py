"""Runs one module on its recorded inputs and weights, and compares its output with the record.

It needs only torch and safetensors. It builds torch.nn's own classes; for another, edit `build`.
"""

import inspect
import json
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file


def build(case: dict[str, Any], weights: dict[str, torch.Tensor]) -> Any:
    """Return the module, with the settings that it had."""
    path, _, name = (case["class"] or "").rpartition(".")
    if not path.startswith("torch.nn.") or not isinstance(getattr(torch.nn, name, None), type):
        sys.exit(f"Edit build() to return your {case['class']!r}; case.json has its settings.")
    cls, settings = getattr(torch.nn, name), {**case["settings"], "bias": "bias" in weights}
    return cls(
        **{key: settings[key] for key in inspect.signature(cls).parameters if key in settings}
    )


def main() -> None:
    """Print each output's relative error, and exit with 1 if one is not within rounding."""
    case = json.loads(Path(__file__).with_name("case.json").read_text())
    values = {**case["constants"], **load_file(Path(__file__).with_name("tensors.safetensors"))}
    weights, inputs, outputs = (
        {key[len(kind) + 1 :]: value for key, value in values.items() if key.split(".")[0] == kind}
        for kind in ("weight", "input", "output")
    )
    module = build(case, weights).train(case["settings"].get("training", False))
    module.load_state_dict(weights, strict=False, assign=True)
    with torch.no_grad():
        result = module(**inputs)
    agrees = True
    for path, expected in outputs.items():
        actual = result
        for key in filter(None, path.split(".")):
            actual = actual[int(key) if key.isdecimal() else key]
        if isinstance(expected, torch.Tensor):
            name = f"output{'.' * bool(path)}{path}"
            if not (finite := expected.isfinite()).all():
                again = torch.equal(actual.isfinite(), finite)
                print(f"{name}: NaN or infinity {'' if again else 'not '}in the recorded places")
                agrees, actual, expected = agrees and again, actual[finite], expected[finite]
            error = float(
                (actual.double() - expected.double()).norm() / (expected.double().norm() or 1)
            )
            agrees &= error <= (
                10 * torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0
            )
            print(f"{name}: relative error {error:.2g}")
    sys.exit(0 if agrees else 1)


if __name__ == "__main__":
    main()
