import pytest
from jobs import TESTS

FIXTURES = TESTS / "fixtures" / "format-1"


@pytest.mark.parametrize(
    "original",
    [
        *(FIXTURES / name for name in ("run", "ranks-run", "checkpoint", "ranks-checkpoint")),
        "saved",
    ],
    ids=lambda path: getattr(path, "name", path),
)
def test_damage_gives_only_clean_refusals(python, original):
    done = python(TESTS / "scripts" / "fuzz.py", original, 60)

    assert done.returncode == 0, done.stderr[-5000:]
    assert min(map(int, done.stdout.split())) > 20
