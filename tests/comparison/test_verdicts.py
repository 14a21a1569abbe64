import dataclasses
import json

import ml_dtypes
import numpy as np
import pytest

import samerun

NAN, INF = np.nan, np.inf
rng = np.random.default_rng(0)


def f32(*values):
    return np.array(values, np.float32)


CASES = [
    (f32(0), f32(0), "identical"),
    (f32(1, 1), f32(1, NAN), "different"),
    (f32(1e-7), f32(-1e-7), "different"),
    (f32(-INF, NAN), f32(-INF, NAN), "identical"),
    (f32(INF, 1), f32(-INF, 1), "different"),
    (f32(NAN, 1), f32(1, NAN), "different"),
    (f32(0, 0), f32(0, 1e-30), "different"),
    (f32(0, 1), f32(-0.0, 1), "close"),
    (f32(1000, -INF), f32(np.nextafter(np.float32(1000), np.float32(INF)), -INF), "close"),
    (np.array([2**53, 0]), np.array([2**53 + 1, 0]), "different"),
    (np.array([True, False]), np.array([True, True]), "different"),
    (np.array([1, 2]), f32(1, 2), "different"),
    (f32(1, 2), np.array([1.0, 2.0]), "close"),
    (f32(1.001, 2), f32(1.001, 2).astype(ml_dtypes.bfloat16), "close"),
    (np.array([1.0, 2.0]), np.array([1 + 1e-9, 2.0]), "different"),
    (f32(1, 1), f32(1, 1).reshape(1, 2), "different"),
    (np.array([1j, 1]), np.array([-1j, 1]), "different"),
    (np.zeros((0, 2)), np.zeros((0, 3)), "different"),
    ("1", 1, "different"),
    ("a", "a", "identical"),
    (None, "", "different"),
    (1.0, 1 + 1e-9, "different"),
    (np.float32(0.1), np.nextafter(np.float32(0.1), np.float32(1)), "close"),
    (float(np.float32(0.1)), float(np.nextafter(np.float32(0.1), np.float32(1))), "different"),
]


@pytest.mark.parametrize("level", ["full", "digest"])
@pytest.mark.parametrize(("reference", "candidate", "verdict"), CASES)
def test_verdict(logged, reference, candidate, verdict, level):
    runs = logged(reference, level=level), logged(candidate, level=level)

    assert samerun.compare(*runs).verdict == verdict
    exact = "identical" if verdict == "identical" else "different"
    assert samerun.compare(*runs, exact=True).verdict == exact


def test_one_wrong_element_in_ten_million_is_found(logged):
    reference = rng.normal(size=(1000, 10_000)).astype(np.float32)
    candidate = reference.copy()
    candidate[871, 4321] += 0.002

    result = samerun.compare(logged(reference), logged(candidate))

    first = result.first
    assert (first.index, first.mismatches, first.rel_l2 < first.limit) == ((871, 4321), 1, True)
    assert first.max_abs == pytest.approx(0.002, rel=1e-3)
    assert "one element" in str(result)
    digests = (logged(array, level="digest") for array in (reference, candidate))
    assert samerun.compare(*digests).verdict == "inconclusive"


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo(np.float32).min, -INF])
def test_a_mask_does_not_hide_an_error(logged, mask):
    scores = np.where(np.tri(40, dtype=bool), rng.normal(size=(40, 40)), mask).astype(np.float32)
    off, rounded = (scores * np.where(scores > -99, np.float32(k), 1) for k in (1.001, 1 + 2e-7))

    assert samerun.compare(logged(scores), logged(off)).verdict == "different"
    assert samerun.compare(logged(scores), logged(rounded)).verdict == "close"
    assert samerun.compare(logged(scores), logged(off, level="digest")).exit_status != 0


@pytest.mark.parametrize("level", ["full", "digest"])
@pytest.mark.parametrize("padding", [0, -1e4])
def test_an_added_mask_does_not_hide_an_error(logged, padding, level):
    scores = np.random.default_rng(0).normal(size=(40, 40))
    mask = np.where(np.tri(40, dtype=bool), 0, -1e4) + np.where(np.arange(40) < 35, 0, padding)
    runs = [
        logged((scores * k + mask).astype(np.float32), level=level) for k in (1, 1.002, 1 + 2e-7)
    ]

    assert samerun.compare(runs[0], runs[1]).exit_status == (1 if level == "full" else 2)
    assert samerun.compare(runs[0], runs[2]).exit_status == (0 if level == "full" else 2)


def test_given_tolerances_follow_numpy(logged):
    runs = logged(np.array([1000.0, 1.0, 0.0])), logged(np.array([1000.5, 1.01, 0.0]))

    first = samerun.compare(*runs, rtol=1e-3).first
    assert (first.index, first.mismatches) == ((1,), 1)
    assert samerun.compare(*runs, rtol=1e-3, atol=0.01).verdict == "close"
    assert samerun.compare(*runs, atol=0.4).first.index == (0,)
    integers = logged(np.array([2**60, 5])), logged(np.array([2**60 + 2, 5]))
    assert [samerun.compare(*integers, atol=n).verdict for n in (1, 2)] == ["different", "close"]


@pytest.mark.parametrize("options", [{"rtol": -1}, {"atol": NAN}, {"exact": True, "rtol": 1}])
def test_senseless_tolerances_are_refused(logged, options):
    with pytest.raises(ValueError, match="tol"):
        samerun.compare(logged(1), logged(1), **options)


@pytest.mark.parametrize(
    ("error", "status"), [(2e-7, "close"), (1e-5, "unchecked"), (1e-3, "different")]
)
@pytest.mark.parametrize("levels", [("digest", "digest"), ("full", "digest")])
def test_digests_estimate_the_error(logged, error, status, levels):
    reference = rng.normal(size=200_000).astype(np.float32)
    candidate = reference + (error * rng.normal(size=200_000)).astype(np.float32)

    result = samerun.compare(logged(reference, level=levels[0]), logged(candidate, level=levels[1]))

    (found,) = result.findings
    assert (found.status, found.estimated) == (status, True)
    assert found.rel_l2 == pytest.approx(error, rel=0.25, abs=3e-7)


def test_digests_call_given_tolerances_only_when_sure(logged):
    reference = rng.normal(size=10_000)
    runs = logged(reference, level="digest"), logged(reference + 1e-3, level="digest")

    verdicts = [samerun.compare(*runs, atol=atol).verdict for atol in (1e-5, 2e-3, 1)]

    assert verdicts == ["different", "inconclusive", "close"]


def test_steps_pair_by_number(logged):
    short, long = logged(1, 2), logged(1, 2, 3)

    assert (samerun.compare(long, short).first.step, samerun.compare(long, short).first.status) == (
        2,
        "missing",
    )
    assert samerun.compare(short, long).first.status == "extra"


def test_a_failed_run_is_inconclusive_unless_it_differs(logged, folder):
    with pytest.raises(KeyError), samerun.record(folder()) as run:
        samerun.log("x", 1)
        raise KeyError

    result = samerun.compare(logged(1, 2), run.path)

    assert not samerun.load(run.path).complete
    assert (result.verdict, result.counts["unchecked"], result.first) == ("inconclusive", 1, None)
    assert samerun.compare(run.path, run.path).verdict == "inconclusive"
    assert samerun.compare(logged(7, 2), run.path).verdict == "different"


def test_nothing_in_common_is_never_the_same(logged):
    assert samerun.compare(logged({"a": 1}), logged({"b": 1})).verdict == "different"
    assert samerun.compare(logged(), logged()).verdict == "inconclusive"
    assert samerun.compare(logged(1), logged(1), ignore=["*"]).verdict == "inconclusive"


def test_findings_keep_execution_order(logged):
    reference = logged({"z": 1, "gone": 1, "a": 1.0, "t": 1})
    result = samerun.compare(reference, logged({"z": 2, "new": 1, "a": 2.0, "t": 2}), ignore="*.t")

    assert [(found.name, found.status) for found in result.findings] == [
        ("x.z", "different"), ("x.new", "extra"), ("x.gone", "missing"), ("x.a", "different"),
    ]  # fmt: skip


def test_the_result_is_frozen_and_its_json_is_strict(logged):
    result = samerun.compare(logged(f32(1, 2)), logged(f32(1, NAN)))

    data = json.loads(result.to_json(), parse_constant=pytest.fail)

    assert set(data) == {field.name for field in dataclasses.fields(result)}
    assert (data["first"]["index"], data["first"]["reason"]) == ([1], "nonfinite")
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.verdict = "identical"


def test_progress_rises_to_one(logged):
    shares = []
    runs = [logged(*(rng.random(100_000) for _ in range(3))) for _ in range(2)]

    samerun.compare(*runs, progress=shares.append)

    assert (shares == sorted(shares), shares[-1], len(set(shares))) == (True, 1, 3)
