import json

import pytest

SCRIPT = """
    import sys, torch
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Dropout(0.5))
    data, generator = torch.randn(32, 4), torch.Generator().manual_seed(0)
    {"seeded": int, "dropout": torch.seed, "shuffle": generator.seed}[sys.argv[1]]()
    for batch in torch.utils.data.DataLoader(data, 8, shuffle=True, generator=generator):
        print(model(batch).sum())
"""


@pytest.mark.parametrize(
    ("case", "status", "words"),
    [
        ("seeded", 0, "DETERMINISTIC"),
        ("dropout", 1, "forward pass, in 1 (Dropout)"),
        ("shuffle", 1, "input data"),
    ],
)
@pytest.mark.framework
def test_check(cli, script, case, status, words):
    done = cli("check", "--twice", script(SCRIPT), case)

    assert (done.returncode, done.stdout.startswith("NOT ")) == (status, bool(status))
    assert words in done.stdout


@pytest.mark.parametrize(
    ("source", "words"), [("pass", "nothing to compare"), ("1 / 0", "first run")]
)
def test_a_script_that_shows_nothing_does_not_pass(cli, script, source, words):
    done = cli("check", script(source))

    assert done.returncode == 2
    assert words in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (
            "list({'red', 'green', 'blue', 'cyan', 'pink', 'grey', 'teal', 'gold'})",
            "PYTHONHASHSEED",
        ),
        ("random.random()", "Call random.seed"),
        ("numpy.random.rand()", "numpy.random.seed"),
        ("numpy.random.default_rng().random()", "default_rng"),
        ("0 if os.environ.get('MKL_NUM_THREADS') else time.time_ns()", "OMP_NUM_THREADS=1"),
        ("time.time_ns()", None),
    ],
)
def test_the_cause_is_confirmed_by_experiment(cli, script, value, cause):
    path = script(f"import numpy, os, random, samerun, time\nsamerun.log('x', {value})")

    done = cli("check", path, env={"PYTHONHASHSEED": "random"})

    confirmed = [line for line in done.stdout.splitlines() if line.startswith("Confirmed")]
    assert (done.returncode, len(confirmed)) == (1, bool(cause))
    assert cause in confirmed[0] if cause else "it still differs" in done.stdout


@pytest.mark.framework
def test_an_unseeded_torch_is_confirmed(cli, script):
    path = script("import torch\ntorch.nn.Linear(2, 2)(torch.ones(2))")

    done = cli("check", "--json", path, env={"PYTHONHASHSEED": "0"})

    assert [cause[:17] for cause in json.loads(done.stdout)["causes"]] == ["torch's generator"]
