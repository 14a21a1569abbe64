import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import samerun


class Cast(nn.Linear):
    def __init__(self, dtype):
        super().__init__(4, 4, dtype=dtype)
        self.dtype = dtype

    def forward(self, x):
        return checkpoint(lambda x: x.to(self.dtype).sin(), super().forward(x), use_reentrant=False)


def record(path, program, **options):
    torch.manual_seed(0)
    with samerun.record(path, **options) as run:
        program(run)
    return path


def half_program(how):
    def program(run):
        if how == "default":
            torch.set_default_dtype(torch.bfloat16)
        model = Cast(torch.float32 if how in (None, "autocast") else torch.bfloat16)
        x = torch.randn(2, 4)
        if how == "methods":
            model, x = model.half(), x.type(torch.HalfTensor).bfloat16()
        with torch.autocast("cpu", enabled=how == "autocast"):
            run.watch(model)(x).sum().backward()

    return program


@pytest.mark.parametrize("how", ["autocast", "default", "methods"])
def test_a_widened_run_is_the_float32_run(folder, how):
    wide = record(folder(), half_program(how), widen=True)

    result = samerun.compare(record(folder(), half_program(None)), wide)

    assert result.verdict == "identical"
    assert "widened" in result.not_covered[0]
    assert torch.ones(1).half().dtype == torch.float16


@pytest.mark.parametrize("module", [torch, safetensors.torch])
def test_half_precision_files_keep_their_values(folder, tmp_path, module):
    weights, file = nn.Linear(4, 4, dtype=torch.bfloat16).state_dict(), tmp_path / "weights"
    (module.save if module is torch else module.save_file)(weights, file)

    def program(run):
        model = nn.Linear(4, 4)
        loaded = (module.load if module is torch else module.load_file)(file)
        model.load_state_dict(loaded, assign=True)
        run.watch(model)(torch.ones(4))

    entries = {e.name: e for e in samerun.load(record(folder(), program, widen=True)).entries}

    assert {entry.dtype for entry in entries.values()} == {"float32"}
    assert entries["weight"].array().tolist() == weights["weight"].tolist()
