import numpy as np
from models import Net, train
from torch import nn

import samerun


def test_it_keeps_the_culprit_and_drops_what_follows(watched):
    faulty = Net()
    faulty.blocks[1].norm.eps = 1e-2
    faulty.embed = nn.Sequential(faulty.embed, nn.Identity())
    runs = watched(Net(), train), watched(faulty, train)
    rename = {"embed.0": "embed", "embed": "wrapper"}

    whole, first = (samerun.compare(*runs, rename=rename, first=flag) for flag in (False, True))

    assert (first.culprit, first.first, first.setup) == (whole.culprit, whole.first, whole.setup)
    assert first.findings[-1] == first.culprit.finding
    assert (first.counts["different"], first.stopped, whole.stopped) == (1, True, False)


def test_later_steps_are_not_read(cli, logged):
    runs = [logged(*[np.ones(4), np.ones(4) * n] * 2) for n in (1, 2)]
    next(runs[1].glob("rank-0/steps/*step2*")).write_text("damaged")

    done = cli("diff", *runs, "--first")

    assert (done.returncode, cli("diff", *runs).returncode) == (1, 2)
    assert done.stdout.endswith("1 identical before it. The comparison stopped there.\n")


def test_without_a_difference_it_reads_to_the_end(logged):
    runs = logged(1.0, 2.0), logged(1.0, 2.0)

    assert samerun.compare(*runs, first=True) == samerun.compare(*runs)
