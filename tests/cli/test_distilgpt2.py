import json
import shutil
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent.parent / "scripts" / "train_gpt2.py"
FAULTS = {
    "input": (1, ""),
    "parameter": (0, "transformer.h.2.mlp.c_fc"),
    "forward": (0, "transformer.h.3.ln_2"),
    "backward": (0, "transformer.h.4.mlp.act"),
    "update": (1, "transformer.h.1.attn.c_proj"),
}


@pytest.mark.framework
def test_an_unchanged_script_on_a_real_model(cli, python, tmp_path):
    recorded = cli("record", "-o", "reference", SCRIPT, "none")
    assert recorded.returncode == 0, recorded.stderr
    assert recorded.stdout == python(SCRIPT, "none").stdout

    cli("record", "-o", "candidate", SCRIPT, "none")
    assert cli("diff", "reference", "candidate").stdout.startswith("IDENTICAL")

    for cause, (step, module) in FAULTS.items():
        cli("record", "-o", "candidate", "--overwrite", SCRIPT, cause)
        culprit = json.loads(cli("diff", "reference", "candidate", "--json").stdout)["culprit"]
        assert (culprit["step"], culprit["module"], culprit["cause"]) == (step, module, cause)
    shutil.rmtree(tmp_path)
