import pytest

TESTS = """
    import os, pytest

    @pytest.mark.parametrize("name", ["a/b", "a:b", "A/b", "x" * 300])
    def test_values(samerun, name):
        samerun.log("name", name)
        samerun.log("n", float(os.environ["N"]))

    class TestGroup:
        @pytest.mark.samerun(atol=5)
        def test_values(self, samerun):
            samerun.log("n", float(os.environ["N"]))
"""


def test_references_are_stored_compared_and_updated(python, script, tmp_path):
    def run(n, *flags):
        return python(
            "-m", "pytest", "-q", script(TESTS, "sub/test_it.py"), *flags, env={"N": n}
        ).stdout

    missing = run("1")
    assert "5 failed" in missing
    assert "--samerun-update" in missing

    assert "5 passed" in run("1", "--samerun-update", "-n", "2")
    assert len(list(tmp_path.glob("sub/__samerun__/test_it/*"))) == 5
    assert "5 passed" in run("1", "-n", "2")

    changed = run("2")
    assert "4 failed, 1 passed in" in changed
    assert "DIFFERENT from step 0, in n" in changed


def test_a_failing_or_empty_test_stores_nothing(python, script, tmp_path):
    source = """
        def test_failing(samerun):
            samerun.log("x", 1)
            assert False
        def test_empty(samerun):
            pass
    """

    done = python("-m", "pytest", "-q", "--samerun-update", script(source, "test_it.py"))

    assert "2 failed in" in done.stdout
    assert not list(tmp_path.rglob("samerun.json"))


@pytest.mark.framework
def test_models_are_watched_unasked(python, script):
    source = """
        import os
        def test_model(samerun):
            import torch
            torch.nn.Sequential(torch.nn.LayerNorm(2, float(os.environ["EPS"])))(torch.arange(2.0))
    """
    path = script(source, "test_it.py")
    python("-m", "pytest", "--samerun-update", path, env={"EPS": "1e-5"})

    assert "forward pass, in 0 (LayerNorm)" in python("-m", "pytest", path, env={"EPS": "1"}).stdout


def test_other_suites_load_nothing(python, script):
    source = """
        import sys
        def test_it():
            assert not {"samerun.storage", "samerun.recording.recording"} & set(sys.modules)
    """

    assert python("-m", "pytest", script(source, "test_it.py")).returncode == 0


def test_a_failure_that_does_not_raise_stores_nothing(python, script, tmp_path):
    source = """
        import unittest, pytest, samerun
        @pytest.mark.usefixtures("samerun")
        class TestCase(unittest.TestCase):
            def setUp(self):
                samerun.log("x", 1)
            def test_failing(self):
                self.fail()
            def test_skipped(self):
                self.skipTest("halfway")
            def test_subtest(self):
                with self.subTest():
                    self.fail()
            def test_passing(self):
                pass
    """

    python("-m", "pytest", "-q", "--samerun-update", script(source, "test_it.py"))

    (stored,) = tmp_path.rglob("samerun.json")
    assert "test_passing" in stored.parent.name


@pytest.mark.framework
def test_a_dithered_test_stores_the_noise_run_that_later_runs_use(python, script, tmp_path):
    script(
        """
        import os, pytest, torch

        @pytest.mark.samerun(dither=os.environ["CASE"] == "dither")
        def test_centre(samerun):
            first, second = torch.nn.Softplus(), torch.nn.LayerNorm(64)
            if os.environ["CASE"] == "other":
                first.forward = lambda x: x.log().exp()
            x = torch.randn(16, 64, generator=torch.Generator()) + 300
            torch.nn.Sequential(first, second)(x)
        """,
        "test_it.py",
    )

    def status(case, *words):
        return python("-m", "pytest", "-q", *words, env={"CASE": case}).returncode

    assert [status("plain", "--samerun-update"), status("other")] == [0, 1]
    assert [status("dither"), status("other")] == [0, 0]
    assert (tmp_path / "__samerun__" / "test_it" / "test_centre.noise").is_dir()


def test_a_port_meets_the_stored_reference(python, script):
    source = """
        import os, numpy, pytest
        PORT = "PORT" in os.environ
        x = numpy.random.default_rng(0).normal(size=(4, 9))

        @pytest.mark.samerun(align=True)
        def test_aligned(samerun):
            rows = x[::-1] if PORT else x
            samerun.log("start" if PORT else "x", rows)
            samerun.log("end" if PORT else "y", rows**2)

        @pytest.mark.samerun(rename={"start": "x"})
        def test_renamed(samerun):
            samerun.log("start" if PORT else "x", x)
    """
    path = script(source, "test_it.py")

    python("-m", "pytest", "-q", "--samerun-update", path)

    assert "2 passed" in python("-m", "pytest", "-q", path, env={"PORT": "1"}).stdout
