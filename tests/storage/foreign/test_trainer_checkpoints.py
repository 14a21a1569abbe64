import pytest
from jobs import TESTS

import samerun


@pytest.mark.framework
def test_what_trainer_and_lightning_save_compares_with_a_changed_copy(python, tmp_path):
    done = python(TESTS / "scripts" / "saved_checkpoints.py")
    assert done.returncode == 0, done.stderr

    def changes(one, other):
        return {f.name: f.index for f in samerun.compare(tmp_path / one, tmp_path / other).findings}

    again = samerun.compare(tmp_path / "first", tmp_path / "second")
    assert again.verdict == "identical"
    assert "training_args.output_dir" in str(again)
    assert changes("first/checkpoint-1", "changed/checkpoint-1") == {
        "optimizer.state.1.exp_avg": (2, 3),
        "training_args.adam_beta2": (),
    }
    assert changes("first.ckpt", "changed.ckpt") == {
        "state_dict.head.weight": (1, 4),
        "hyper_parameters.activation": None,
    }
