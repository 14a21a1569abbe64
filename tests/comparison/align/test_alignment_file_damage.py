import torch
from fuzzing import fuzz

import samerun
from samerun.comparison.align.content.saved import write_alignment


def test_damage_gives_a_result_or_a_clear_error(tmp_path):
    for side, before in (("reference", []), ("candidate", [torch.nn.Identity()])):
        torch.manual_seed(0)
        with samerun.record(tmp_path / side) as run:
            run.watch(torch.nn.Sequential(*before, torch.nn.Linear(4, 3)))(torch.randn(2, 4))
    (samples := tmp_path / "samples").mkdir()
    found = samerun.compare(tmp_path / "reference", tmp_path / "candidate", align=True)
    write_alignment(found.alignment, samples / "alignment.yaml")
    (samples / "renames.yaml").write_text("'1': '0'\n'0': skipped\n'*.weight': {axes: [0, 1]}\n")

    fuzz("alignment", samples)
