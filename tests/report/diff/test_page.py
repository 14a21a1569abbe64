import re
import shutil

import numpy as np
import pytest
import torch
from hostile import CONTROLS, MARKUP
from jobs import as_rank
from models import Net, train
from playwright.sync_api import expect

import samerun
from samerun.comparison.inspection import Inspection
from samerun.report.diff import rows


@pytest.fixture
def runs(watched):
    faulty = Net()
    faulty.blocks[1].norm.eps = 1e-2
    return watched(Net(), train), watched(faulty, train)


@pytest.fixture
def page_of(visit, tmp_path):
    def open_diff(*runs, colours="light", **options):
        samerun.compare(*runs, **options).save(tmp_path / "diff.html")
        return visit(tmp_path / "diff.html", color_scheme=colours)

    return open_diff


def test_search_and_click_through_to_the_culprit(cli, runs, visit, tmp_path):
    done = cli("diff", *runs, "--html", "out/diff.html")
    page = visit(tmp_path / "out" / "diff.html")

    assert (done.returncode, done.stderr) == (1, "")
    assert page.inner_text("h1") == done.stdout.splitlines()[0]
    assert "blocks.1.norm.eps" in page.inner_text("header")

    page.fill("#search", "head weight")
    assert page.inner_text("#matches").startswith("2 of ")
    page.get_by_role("treeitem", name="gradient of weight").click()
    assert page.inner_text("#detail h3") == "gradient of head.weight"

    page.get_by_role("button", name="Show the culprit").click()
    found = samerun.compare(*runs).culprit.finding
    assert page.inner_text("#detail h3") == "blocks.1.norm.output"
    assert "starts here" in page.inner_text("[aria-selected=true]")
    assert f"{list(found.index)}\t{found.reference.value:.9g}" in page.inner_text("#detail")
    expect(page.get_by_alt_text("Heat map of the error")).to_have_js_property("naturalWidth", 8)
    bars = page.locator("#detail .bars title").all_text_contents()
    assert sum(int(bar.split()[0]) for bar in bars) == found.mismatches


def test_the_keyboard_reaches_an_entry(page_of, runs):
    page = page_of(*runs)

    page.keyboard.press("/")
    page.keyboard.type("blocks.0.left")
    for key in ("Enter", "Home", "ArrowDown", "ArrowRight", "ArrowRight", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    assert page.inner_text("#detail h3") == "blocks.0.left.input.input"

    page.keyboard.press("ArrowLeft")
    page.keyboard.press("ArrowLeft")
    assert page.get_by_role("treeitem").count() == 4
    assert page.locator(":focus").get_attribute("aria-expanded") == "false"


def test_a_module_shows_its_two_passes_apart(page_of, runs):
    embed = page_of(*runs).get_by_role("treeitem", name="embed")

    marks = [mark.get_attribute("title") for mark in embed.get_by_role("img").all()]

    assert marks == ["forward pass: identical", "backward pass: different"]


def test_marks_and_the_limit_stand_at_their_ticks(page_of, logged):
    ones = np.ones(4, np.float32)
    page = page_of(logged(ones), logged(ones * np.float32(1.001)))

    def middle(selector):
        box = page.locator(selector).bounding_box()
        return box["y"] + box["height"] / 2

    for mark, tick in [(".marks", "1e-3"), (".limit", "1e-5")]:
        assert abs(middle(f"#order {mark}") - middle(f"#order text:text-is('{tick}')")) < 3


def test_the_charts_choose_a_step_and_an_entry(page_of, runs):
    page = page_of(*runs)

    for chart in ("#steps svg", "#order svg"):
        box = page.locator(chart).bounding_box()
        page.locator(chart).click(position={"x": box["width"] - 2, "y": box["height"] / 3})

    assert page.locator("#view option:checked").inner_text() == "step 2"
    assert page.inner_text("#detail h3") in ("loss", "gradient of embed.weight")


def test_dark_mode_reaches_the_charts(page_of, runs):
    script = "node => getComputedStyle(node).fill + getComputedStyle(document.body).background"
    light, dark = (
        page_of(*runs, colours=colours).locator("#order text").first.evaluate(script)
        for colours in ("light", "dark")
    )

    assert light.startswith("rgb(89, 99, 110)rgb(255, 255, 255)")
    assert dark.startswith("rgb(154, 165, 177)rgb(15, 19, 24)")


def test_images_stand_side_by_side(page_of, logged):
    images = np.random.default_rng(0).random((2, 3, 20, 30), np.float32)
    page = page_of(logged(images), logged(images[:, ::-1]))

    for name in ("Reference", "Candidate", "Error"):
        expect(page.get_by_alt_text(name, exact=True)).to_have_js_property("naturalWidth", 30)


def test_markup_stays_text(page_of, folder):
    def record(value, source):
        with samerun.record(folder() / MARKUP.replace("/", "")) as run:
            model = Net()
            model.add_module(MARKUP, model.embed)
            run.watch(model, MARKUP)
            run.describe(config={MARKUP: value, "text": source})
            samerun.log(MARKUP + CONTROLS, value)
            samerun.log("长" * 100_000, [value, object()])
            train(model, 1)
        return run.path

    page = page_of(record(MARKUP, f"a\n{MARKUP}"), record(CONTROLS, "a\nb"))

    assert page.inner_text("#detail h3").startswith(MARKUP)
    assert f"-{MARKUP}" in page.inner_text("main .source")
    assert "not captured" in page.inner_text("main details")
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("one", "other", "shown"),
    [
        ([np.array([1, NAN, -INF])], [np.array([NAN, NAN, INF])], "NaN or infinity on one side: 2"),
        ([np.array([1e308, -1e308])], [np.array([-1e308, 5e-324])], "1e+308"),
        ([np.zeros(2)], [np.array([0, 1e-300])], "1e-300"),
        ([np.array([2**53, 0])], [np.array([2**53 + 1, 0])], "9007199254740993"),
        ([np.array([1j, 2])], [np.array([2j, 2])], "2j"),
        ([np.array([True, False])], [np.array([True, True])], "Worst elements"),
        ([np.zeros((0, 3))], [np.zeros((0, 4))], "float64[0, 4]"),
        ([1.0, 2.0], [1.0], "only in the reference"),
        (["same"], ["same"], "Both runs"),
    ],
)
def test_odd_values_render(page_of, logged, one, other, shown):
    assert shown in page_of(logged(*one), logged(*other)).inner_text("#detail")


def test_empty_runs_and_digests_render(page_of, logged):
    assert "nothing to compare" in page_of(logged(), logged()).inner_text("h1")

    digests = (logged(np.arange(200.0) * n, level="digest") for n in (1, 2))
    assert "Only digests were kept" in page_of(*digests).inner_text("#detail")


def test_renamed_files_get_their_close_up(page_of, tmp_path):
    np.savez(tmp_path / "a.npz", w=np.eye(3)[:2], skipped=1)
    np.savez(tmp_path / "b.npz", v=2 * np.eye(3)[:2].T, skipped=2)
    rename = {"v": {"to": "w", "axes": [1, 0]}}

    page = page_of(tmp_path / "a.npz", tmp_path / "b.npz", rename=rename, ignore="skip*")

    assert "Equal elements: 4." in page.inner_text("#detail")
    assert "Ignored: 'skip*'" in page.inner_text("main")


def test_runs_that_changed_or_went_since_are_not_shown(logged, visit, tmp_path):
    one, other = logged(np.ones(3)), logged(np.zeros(3))
    comparison = samerun.compare(one, other)
    shutil.rmtree(other)
    comparison.save(tmp_path / "gone.html")
    logged(np.full(3, 7.0)).rename(other)
    comparison.save(tmp_path / "changed.html")

    for name in ("gone.html", "changed.html"):
        page = visit(tmp_path / name)
        assert "[0]\t1\t0" in page.inner_text("#detail")
        assert "could not be read again" in page.inner_text("main")
        assert "7" not in page.inner_text("#detail")


def test_a_huge_diff_says_what_it_left_out(page_of, logged, monkeypatch):
    monkeypatch.setattr(rows, "MOST_ROWS", 1000)
    before = [1.0] * 3000
    page = page_of(logged(before, 1.0), logged([1.0] * 1500 + [2.0] * 1499 + [9.0], 2.0))

    listed, left = re.search(
        r"lists (\d+) of 1,501 findings; (\d+)", page.inner_text("main")
    ).groups()
    assert int(listed) + int(left) == 1501
    assert page.inner_text("#detail h3") == "x.1500"
    assert page.get_by_role("treeitem").count() < 300
    page.fill("#search", "x.2999")
    assert page.inner_text("#matches").startswith("1 of 1,000")


def test_what_follows_the_first_difference_is_not_called_identical(page_of, tmp_path):
    np.savez(tmp_path / "a.npz", same=[1.0], first=[1.0], later=[1.0])
    np.savez(tmp_path / "b.npz", same=[1.0], first=[2.0], later=[3.0])

    page = page_of(tmp_path / "a.npz", tmp_path / "b.npz", first=True)

    assert page.locator("[aria-selected] .mono").all_inner_texts() == ["same", "first"]


def test_steps_that_a_live_check_never_reached_are_not_drawn_as_equal(folder):
    def record(path, wrong=None, **options):
        with samerun.record(path, **options):
            for step in range(5):
                samerun.log("x", np.full(2, 1.0 + (step == wrong)))
                samerun.step()
        return path

    reference = record(folder())
    with pytest.raises(samerun.Mismatch) as caught:
        record(folder(), wrong=1, against=reference)

    assert Inspection(caught.value.comparison).steps == [0, 1]


def test_a_deep_culprit_stays_in_sight(page_of, watched):
    def record(layer):
        for _ in range(40):
            layer = torch.nn.Sequential(layer)
        return watched(layer, lambda model: model(torch.ones(2)))

    page = page_of(record(torch.nn.Softmax(0)), record(torch.nn.LogSoftmax(0)))

    tree, tag = (page.locator(selector).bounding_box() for selector in ("#tree", "#tree .tag"))
    assert tag["x"] + tag["width"] < tree["x"] + tree["width"]


def test_a_page_across_ranks_says_that_it_covers_only_weights(folder, visit, tmp_path):
    path = folder()
    for rank in range(2):
        with as_rank(rank, 2), samerun.record(path) as run:
            train(run.watch(Net()), 1)
    samerun.compare_ranks(path).save(tmp_path / "ranks.html")

    text = visit(tmp_path / "ranks.html").inner_text("body")

    assert text.startswith("samerun compared the ranks of")
    assert "only weights are compared" in text


def test_no_limit_is_drawn_where_atol_decides(page_of, logged):
    page = page_of(logged(np.ones(2)), logged(np.full(2, 2.0)), rtol=1e-3, atol=5)

    assert page.locator("#order .limit").get_attribute("d") == ""
    assert "the limit" not in page.inner_text("#charts")
