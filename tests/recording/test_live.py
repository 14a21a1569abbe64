import traceback

import pytest
import torch
from models import Net, ScaleGradient, train

import samerun


def test_it_stops_in_the_module_that_differs(watched):
    reference, faulty = watched(Net(), train), Net()
    faulty.blocks[1].norm.eps = 1e-2

    with pytest.raises(samerun.Mismatch, match=r"blocks\.1\.norm\.eps") as caught:
        watched(faulty, train, against=reference, level="digest")

    assert caught.value.comparison.culprit.module == "blocks.1.norm"
    assert caught.value.comparison.counts["different"] == 1
    assert "optimizer" not in [change.path for change in caught.value.comparison.setup]
    assert "h = self.norm(x)" in "".join(traceback.format_tb(caught.tb))


def test_it_stops_in_the_backward_pass(watched):
    reference, faulty = watched(Net(), train), Net()
    faulty.head.register_forward_pre_hook(lambda _, x: ScaleGradient.apply(x[0], 2))

    with pytest.raises(samerun.Mismatch) as caught:
        watched(faulty, train, against=reference)

    assert (caught.value.comparison.culprit.module, caught.value.comparison.culprit.cause) == (
        "head",
        "backward",
    )
    assert "loss.backward()" in "".join(traceback.format_tb(caught.tb))


@pytest.mark.parametrize("level", ["full", "digest"])
def test_a_matching_run_goes_through(watched, folder, level):
    reference = watched(Net(), train, level=level)

    with samerun.record(folder(), against=reference) as run:
        train(run.watch(torch.compile(Net(), backend="eager")))

    assert run.comparison.verdict == "identical"


@pytest.mark.parametrize(
    "values", [({"a": 1},), ({"a": 1, "b": 2}, 5), ({"a": 1, "b": 2, "c": 3},), ()]
)
def test_what_is_on_one_side_only_raises(logged, values):
    with pytest.raises(samerun.Mismatch, match="nly in the"):
        logged(*values, against=logged({"a": 1, "b": 2}))


def test_a_swallowed_mismatch_is_raised_again_at_the_end(logged, folder):
    reference = logged(1)
    with pytest.raises(samerun.Mismatch), samerun.record(folder(), against=reference):
        with pytest.raises(samerun.Mismatch):
            samerun.log("x", 2)
        samerun.step()


def test_tolerances_and_bad_references(logged, tmp_path):
    reference = logged(1.0)

    assert samerun.load(logged(1.5, against=reference, atol=1)).complete
    with pytest.warns(samerun.SamerunWarning, match="inconclusive"):
        logged(object(), against=reference)
    with pytest.raises(ValueError, match="both"):
        samerun.record(reference, overwrite=True, against=reference)
    with pytest.raises(FileNotFoundError):
        samerun.record(tmp_path / "new", against=tmp_path / "nowhere")


def test_the_command(cli, script):
    path = script(
        "import sys, samerun\nfor n in sys.argv[1:]:\n    "
        "samerun.log('n', int(n)); samerun.step()\n"
    )
    cli("record", "-o", "good", path, 1, 2)

    same, other, short = (
        cli("record", "-o", "new", "--overwrite", "--against", "good", path, *words)
        for words in ([1, 2], [1, 3], [1])
    )

    assert (same.returncode, other.returncode, short.returncode) == (0, 1, 1)
    assert "IDENTICAL" in same.stderr
    assert 'script.py", line 3' in other.stderr
    assert "DIFFERENT from step 1" in short.stderr
