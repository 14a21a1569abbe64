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
    done = cli("check", script(SCRIPT), case)

    assert (done.returncode, done.stdout.startswith("NOT ")) == (status, bool(status))
    assert words in done.stdout


@pytest.mark.parametrize(
    ("source", "words"), [("pass", "nothing to compare"), ("1 / 0", "first run")]
)
def test_a_script_that_shows_nothing_does_not_pass(cli, script, source, words):
    done = cli("check", script(source))

    assert done.returncode == 2
    assert words in done.stdout + done.stderr
