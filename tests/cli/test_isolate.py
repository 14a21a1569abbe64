import pytest
from models import Net, train


@pytest.mark.parametrize("module", ["blocks.1.norm", "blocks.0.left", "blocks.0.act"])
def test_the_case_runs_by_itself(watched, cli, python, module):
    assert cli("isolate", watched(Net(), train), module, "-o", "case", "--step", 1).returncode == 0

    done = python("case/run.py")

    assert (done.returncode, done.stdout) == (0, "output: relative error 0\n")


def test_a_changed_setting_fails_the_case(watched, cli, python, tmp_path):
    cli("isolate", watched(Net(), train), "blocks.1.norm", "-o", "case")
    case = tmp_path / "case" / "case.json"
    case.write_text(case.read_text().replace("1e-05", "0.01"))

    assert python("case/run.py").returncode == 1


@pytest.mark.parametrize(
    ("level", "module", "output", "words"),
    [
        ("digest", "head", "case", "only digests"),
        ("full", "tail", "case", "no such call"),
        ("full", "head", ".", "not an empty"),
    ],
)
def test_what_cannot_be_isolated_is_refused(watched, cli, level, module, output, words):
    done = cli("isolate", watched(Net(), train, level=level), module, "-o", output)

    assert (done.returncode, words in done.stderr) == (2, True)
