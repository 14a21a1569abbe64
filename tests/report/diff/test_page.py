"""What the page of a comparison says, in each browser."""

import re

import numpy as np
import pytest
from browsers import FITS_THE_WINDOW
from hostile import MARKUP
from sample_pages import RESULTS, compare_logged

import samerun
from samerun.comparison.inspection import Inspection
from samerun.report.diff import details, rows


def panel(tab, entry):
    tab.follow(f"#entry={entry}")
    assert tab.text("#detail h3") == entry
    return tab.text("#detail")


def test_a_passing_page_opens_with_all_that_it_does_not_cover(visit, page):
    tab = visit(page("passing"), width=390, height=700)

    assert tab.text("h1").startswith("IDENTICAL")
    assert tab.each("header #not-covered li") == RESULTS["passing"].not_covered
    assert "were not recorded: 'blocks.1.*'" in tab.text("#not-covered")
    assert "Both runs have a fault at step 1" in tab.text("header .caveat#notes")
    assert tab.text("#extent") == "3 steps compared"
    assert tab.in_sight("header")
    assert tab.each("#charts") == []


def test_an_inconclusive_page_opens_on_the_doubt_and_says_how_to_settle_it(visit, page):
    tab = visit(page("undecided"))

    assert tab.text("h1").startswith("INCONCLUSIVE: cleared up to step 0, 0.output")
    assert "--dither" in tab.text("header .command")
    assert "too near the limit" in tab.text("#detail")
    assert "0.output" in tab.text("#limits details[open]")


def test_a_failing_page_shows_the_culprit(visit, page):
    tab, result = visit(page("failing")), RESULTS["failing"]
    found = result.culprit.finding

    assert tab.text("h1") == str(result).splitlines()[0]
    assert "blocks.1.norm.eps" in tab.text("header")
    assert "After the culprit, close only means" in tab.text("header")
    assert tab.text("#detail h3") == "blocks.1.norm.output"
    assert "starts here" in tab.text("[aria-selected=true]")
    assert f"{list(found.index)}\t{found.reference.value:.9g}" in tab.text("#detail")
    bars = tab.each("#detail .bars")
    assert sum(int(bar.split()[0]) for bar in bars) == found.mismatches
    assert tab.each("#detail img") == []  # its shape, [3, 5, 8], is that of a colour image
    marks = "item => [...item.querySelectorAll('[role=img]')].map(mark => mark.title)"
    assert tab.one("[role=treeitem]", marks, "embed") == [
        "forward pass: identical",
        "backward pass: different",
    ]


def test_a_replays_faults_come_worst_first_and_lead_to_their_entries(visit, page):
    tab, result = visit(page("replayed")), RESULTS["replayed"]
    listed = tab.each("#faults li")

    assert [line.split()[0] for line in listed] == ["blocks.1.norm", "blocks.1", "blocks.0.norm"]
    assert "\n  ".join(listed) in str(result)
    assert "\n  ".join(listed) in samerun.render_markdown(result)
    assert result.faults[0].module == "blocks.0.norm"

    tab.click("#faults a", "blocks.1 (Block)")
    assert tab.text("#detail h3") == "blocks.1.right.input.input"
    assert tab.in_sight("#detail h3")


def test_the_page_of_explain_opens_with_the_line(visit, page):
    tab = visit(page("explained"), width=390, height=700)

    assert "python train.py (now) with the reference python train.py (main)" in tab.text("#subject")
    assert tab.each("#lines > .lines .text") == ["return x.tanh() / 2", "return x.tanh() / 3"]
    assert "0.667 times the reference's" in tab.text("#lines")
    assert tab.in_sight("#lines")
    assert tab.text("#experiments") == "reference: 1 step, to find the line 1.2 s"
    assert tab.run(FITS_THE_WINDOW)


def test_an_aligned_page_has_both_runs_names(visit, page):
    tab = visit(page("aligned"), width=390)

    assert tab.text("#subject").endswith("paired by value")
    assert "In the candidate, that is gate." in tab.text("header")
    assert "Why, probably" not in tab.text("header")
    assert "<absent>" not in tab.text("header") and "<absent>" in tab.text(".changes")
    assert tab.each("header a[href='#setup']") == ["All 6 changes"]
    assert "In the candidate, it is gate.output" in tab.text("#detail")
    assert tab.each("#trees .removed td") == ["act", "gate"]
    assert tab.run(FITS_THE_WINDOW)

    tab.click("#trees a", "down")
    assert tab.text("#detail h3") == "down.output"
    assert tab.in_sight("#detail h3")


def test_a_heat_map_has_ticks_and_gives_the_error_under_the_pointer(visit, page):
    tab = visit(page("tensors"), "#entry=spotted")

    def read(row, column, rows=6, columns=4):
        tab.hover("#detail canvas", at=((column + 0.5) / columns, (row + 0.5) / rows))
        return tab.text("#detail .readout")

    assert tab.each(".heat .up") == ["[0, 0]", "[1, 0]"]
    assert tab.each(".heat .across") == ["0", "1", "2", "3"]
    assert [read(5, 3), read(1, 0), read(3, 1), read(0, 0)] == [
        "At [1, 2, 3]: 0.5",
        "At [0, 1, 0]: 4.2e-4",
        "At [1, 0, 1]: NaN or infinity",
        "At [0, 0, 0]: equal",
    ]
    cells, tick = tab.box("#detail canvas"), tab.box(".heat .up", "[1, 0]")
    assert abs((tick["top"] + tick["bottom"]) / 2 - cells["top"] - cells["height"] * 3.5 / 6) < 2
    pixels = "canvas => [...canvas.getContext('2d').getImageData(2, 5, 2, 1).data]"
    assert tab.one("#detail canvas", pixels) == [0, 0, 0, 0, 253, 231, 36, 255]

    panel(tab, "pooled")
    assert read(33, 99, 34, 100) == "Worst from [99, 297] to [99, 299]: 2"

    panel(tab, "images")
    assert tab.each("#detail img", "image => image.decode().then(() => image.naturalWidth)") == [
        30,
        30,
    ]
    assert len(tab.each("#detail canvas")) == 2


def test_odd_values_render_and_a_missing_heat_map_has_its_reason(visit, page):
    tab = visit(page("tensors"))
    shown = {
        "nan": "NaN or infinity on one side: 2",
        "huge": "1e+308",
        "tiny": "1e-300",
        "integers": "9007199254740993",
        "complex": "2j",
        "flags": "Worst elements",
        "same": "Both runs",
        "empty": "No heat map: the shapes differ",
        "list.1": "No heat map: only one run has this entry",
        "words": "No heat map: this is not a tensor of numbers",
        "number": "Value: 1 → 2\n\nNo heat map: this is a single number",
    }

    for entry, text in shown.items():
        assert text in panel(tab, entry)


def test_marks_and_the_limit_stand_at_their_ticks(visit, page):
    tab = visit(page("scaled"))
    tick, ring = tab.box("#order .up", "1e-3"), tab.box("#order .chosen")

    assert abs(tick["top"] + tick["bottom"] - ring["top"] - ring["bottom"]) < 4
    start = tab.one("#order .limit", "path => path.getPointAtLength(0).y")
    assert abs(start - float(tab.one("#order .up", "n => n.getAttribute('y')", "1e-5"))) < 1


def test_digests_have_no_heat_map_and_atol_draws_no_limit(visit, page):
    tab = visit(page("digests"))

    assert "No heat map: only digests were kept" in tab.text("#detail")
    assert tab.each("#dashed") == []
    assert tab.run("() => document.querySelector('#order .limit').getAttribute('d')") == ""


def test_the_step_chart_draws_only_figures_and_has_no_holes(visit, page):
    tab = visit(page("long_run"))
    line = tab.one("#steps .line.logged", "path => path.getAttribute('d')")
    heights = [float(y) for y in re.findall(r" ([\d.]+)", line)]

    assert (line.count("M"), len(heights)) == (1, 21)
    assert heights == sorted(heights, reverse=True)
    assert heights[0] - heights[-1] > 80
    assert max(map(int, tab.each("#steps .across"))) <= 500
    assert "Only one run has steps 501 to 899." in tab.text("#steps")
    held = tab.run("() => [...document.getElementById('view').options].map(o => o.text.slice(5))")
    assert max(np.diff([*map(int, held)])) <= 16

    tab.hover("#steps .line.identical")
    assert tab.text("#steps .readout").endswith(": no difference")
    tab.follow("#step=411")
    assert "does not hold the entries of step 411" in tab.text("#notice")
    assert "Steps 410 to 411: logged 0.11" in tab.text("#notice")


def test_the_loss_is_not_drawn_through_steps_where_it_is_close(visit, page):
    tab = visit(page("odd_losses"))
    marks = tab.one("#steps .marks.loss", "path => path.getAttribute('d')")

    assert marks.count("M") == 2
    assert tab.run("() => document.querySelector('#steps .line.loss').getTotalLength()") == 0
    assert "loss, where not close" in tab.text("#legend")
    assert "outside the models" in tab.text("#tree") and "logged" not in tab.text("#tree")


def test_markup_stays_text(visit, page):
    tab = visit(page("hostile"))

    assert tab.text("#detail h3").startswith(MARKUP)
    assert f"-{MARKUP}" in tab.text("main .source")
    assert "not captured" in tab.one("#limits details", "node => node.textContent")
    assert tab.each("img") == []
    assert tab.run(FITS_THE_WINDOW)

    tab.click("#to-lead")
    assert visit(page("hostile"), tab.address()).text("#detail h3").startswith(MARKUP)
    tab.follow("#module=<img src=x>")
    assert tab.text("#notice") == "This page lists no <img src=x> in step 0."


def test_a_page_says_what_was_not_compared(visit, page):
    assert "nothing to compare" in visit(page("nothing")).text("h1")

    tab = visit(page("ranks"))
    assert tab.text("#subject").startswith("samerun compared the ranks of")
    assert "only weights are compared" in tab.text("header")

    tab = visit(page("renamed"))
    assert "Equal elements: 4." in tab.text("#detail")
    assert "Ignored: 'skip*'" in tab.text("header")
    assert "What follows the first difference was not compared." in tab.text("header")
    assert tab.each("[aria-selected] .mono") == ["same", "w"]


@pytest.mark.parametrize("name", ["gone", "changed"])
def test_runs_that_changed_or_went_since_are_not_shown(visit, page, name):
    tab = visit(page(name))

    assert "[0]\t1\t0" in tab.text("#detail")
    assert "could not be read again" in tab.text("#no-heat-map")
    assert "could not be read again" in tab.text("#left-out")
    assert "7" not in tab.text("#detail")


@pytest.fixture(scope="module")
def huge(tmp_path_factory):
    folder, ones = tmp_path_factory.mktemp("huge"), np.ones(2)
    pairs = {
        "x": ([1.0] * 3000, [1.0] * 1500 + [2.0] * 1499 + [9.0]),
        "large": (np.ones(99), np.full(99, 70.0)),
        **{f"t{n}": (ones, ones * (50 + n)) for n in range(3)},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "MOST_ROWS", 1000)
        patch.setattr(details, "MOST_DETAILS", 2)
        patch.setattr(details, "MOST_ELEMENTS", 100)
        pairs = {"x": pairs.pop("x"), "t0": pairs.pop("t0"), **pairs}
        compare_logged(folder, pairs).save(folder / "page.html")
    return folder / "page.html"


def test_a_huge_diff_says_what_it_left_out(visit, huge):
    tab = visit(huge)

    listed, left = re.search(r"lists (\d+) of 1,504 findings; (\d+)", tab.text("main")).groups()
    assert int(listed) + int(left) == 1504
    assert tab.text("#detail h3") == "x.1500"
    assert len(tab.each("[role=treeitem]")) < 300
    assert "heat maps are left out for 2 listed entries" in tab.text("#left-out")
    assert "this tensor did not fit" in panel(tab, "large")
    assert "a page holds at most" in panel(tab, "t2")
    assert "Equal elements: 0" in panel(tab, "t1")
    assert "different" in panel(tab, "x.2999")


def test_heat_maps_stop_at_their_share_of_the_file(tmp_path, monkeypatch):
    values = np.random.default_rng(0).random((40, 48, 128))
    result = compare_logged(tmp_path, {"x": (list(values), list(2 * values))})
    monkeypatch.setattr(details, "_MOST_BYTES", 100_000)

    result.save(tmp_path / "page.html")

    text = (tmp_path / "page.html").read_text()
    assert len(text) < 200_000
    assert "heat maps are left out for 35 listed entries" in text


@pytest.mark.slow
def test_the_page_of_a_distilgpt2_step_is_small_and_needs_no_network(visit, page):
    tab = visit(page("distilgpt2"))

    assert page("distilgpt2").stat().st_size < 5e6
    assert tab.text("#detail h3") == "transformer.h.3.ln_2.output"
    assert len(tab.each("#detail canvas")) == 1
    tab.type("/", "h.1", "Enter")
    assert tab.text("#detail h3").startswith("gradient of transformer.h.1.")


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
