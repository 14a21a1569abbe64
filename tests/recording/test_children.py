import pytest

import samerun

pytestmark = pytest.mark.framework
SCRIPT = """
    import multiprocessing, subprocess, sys, torch
    how, rate = sys.argv[1], float(sys.argv[2])

    class Doubled(torch.utils.data.Dataset):
        def __len__(self): return 2
        def __getitem__(self, n): return torch.nn.Linear(1, 1)(torch.ones(1)).detach() * 0 + n

    def train(number):
        torch.manual_seed(number)
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), rate if number else 0.1)
        for x in torch.utils.data.DataLoader(Doubled(), num_workers=int(how == "here")):
            model(x).sum().backward()
            optimizer.step()

    if __name__ == "__main__":
        if how == "here":
            train(1)
        elif how == "launch":
            subprocess.run([sys.executable, __file__, "here", str(rate)], check=True)
        elif how == "pool":
            with multiprocessing.get_context("fork").Pool(2) as pool:
                pool.map(train, [1])
        else:
            torch.nn.Tanh()(torch.ones(1))
            children = [multiprocessing.get_context(how).Process(target=train, args=(n,)) for n in (0, 1)]
            for child in children: child.start()
            for child in children: child.join()
"""


@pytest.fixture
def recorded(cli, script, folder):
    def record(*words):
        done = cli("record", "-o", path := folder(), script(SCRIPT), *words)
        assert (done.returncode, done.stderr) == (0, "")
        return path

    return record


@pytest.mark.parametrize("how", ["fork", "spawn"])
def test_children_are_compared_in_the_order_of_their_start(recorded, how):
    result = samerun.compare(recorded(how, 0.1), recorded(how, 0.2))

    assert (result.culprit.reason, result.children, result.cut_short) == ("settings", (1, 2), {})
    assert {found.rank for found in result.findings} == {2}
    assert "child process 2" in str(result)


def test_an_only_child_is_the_run_and_loader_workers_are_left_out(recorded):
    reference = recorded("here", 0.1)

    assert samerun.load(reference).steps == {0: [0, 1]}
    assert samerun.compare(reference, recorded("launch", 0.1)).verdict == "identical"


def test_a_pool_s_workers_finish_their_recordings(recorded):
    result = samerun.compare(recorded("pool", 0.1), recorded("pool", 0.2))

    assert (result.culprit.reason, result.cut_short) == ("settings", {})


def test_a_child_s_own_sitecustomize_still_runs(cli, script, tmp_path):
    script("print('customised')", "site/sitecustomize.py")
    parent = script("import subprocess, sys; subprocess.run([sys.executable, '-c', 'print(1)'])")

    done = cli(
        "record",
        "-o",
        "run",
        parent,
        env={"PYTHONPATH": f"{tmp_path / 'site'}:{samerun.__path__[0]}/.."},
    )

    assert sorted(done.stdout.split()) == ["1", "customised", "customised"]
