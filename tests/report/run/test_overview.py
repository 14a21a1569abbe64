import re
import shutil
import sys
import xml.etree.ElementTree as ET
from pathlib import Path

import keras
import numpy as np
import pypdfium2
import pytest
import torch
from browsers import FITS_THE_WINDOW
from hostile import MARKUP
from models import Net, batch, train
from sample_pages import RESULTS
from torch import nn

import samerun
from samerun.report.run.overview import overview

FIXTURE = Path(__file__).parent.parent.parent / "fixtures" / "format-1" / "run"


def pdf_text(path):
    document = pypdfium2.PdfDocument(path)
    return re.sub(r"\s", "", "".join(page.get_textpage().get_text_range() for page in document))


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.fixture
def trained(folder):
    with samerun.record(folder()) as run:
        rest, _ = samerun.split(list(range(100)), 0.2, seed=7)
        run.describe(small=samerun.split(rest, 10, seed=8)[1])
        train(run.watch(Net()))
    return run.path


def test_the_page_links_layers_to_objects(visit, page):
    tab = visit(page("trained"))

    assert "and 1 more like it" in tab.text(".flows")
    assert "embed\tLinear\t[3, 5, 4]\t[3, 5, 8]\tweight [8, 4]\nbias [8]\t40" in tab.text(".layers")
    assert re.search(r"the remainder\t80\t7\t.*\nsmall\t10\t10\t8", tab.text("#splits"))
    assert all(tab.each("a", "link => !!document.querySelector(link.hash)"))
    tab.click(".layers a", "blocks.1.norm")
    assert tab.text("article:target h4") == "model.blocks.1.norm"
    assert "Used by model.blocks.1" in tab.text("article:target")


def test_the_page_shows_the_loss_the_schedule_and_one_optimizer(visit, page):
    tab = visit(page("trained"))

    assert tab.each("#training figure:has(svg) b") == ["Loss at backward()", "Learning rate"]
    assert "lowest 0, highest 0.005" in tab.text("#schedule")
    assert "were not recorded: head.bias" in tab.text(".caveat")
    assert tab.in_sight("#schedule")
    assert len(tab.each("article", text="adamw.AdamW")) == 1
    assert "lr\t\n0.0 at first, and then its schedule" in tab.each("article", text="adamw.AdamW")[0]
    (functions,) = tab.each("#objects section", text="Code that the objects above hold")
    assert "lambda step: step / 4" in functions
    assert "Linear.forward" not in tab.text("main")


def test_the_search_finds_a_version_and_puts_an_exact_name_first(visit, page):
    tab = visit(page("trained"))

    tab.type("/", "torch")
    assert torch.__version__ in tab.text("#environment tr")
    assert tab.in_sight("#environment tr")

    tab.fill("#search", "blocks.1")
    places = tab.each("article", "node => [node.offsetTop, node.offsetLeft, node.innerText]")
    assert min(places)[2].split()[0] == "model.blocks.1" != places[0][2].split()[0]
    tab.click("article.exact a", "blocks.1.left")
    assert tab.in_sight("article:target h4")
    assert tab.each("#training")


def test_the_pdf_has_every_section(cli, page, tmp_path):
    done = cli("report", page("trained").with_name("run"), "-o", "run.PDF")
    text = pdf_text(tmp_path / "run.PDF")

    assert (done.returncode, done.stderr) == (0, "")
    for part in ["Learningrate", "Loggednumbers", "Dataflowofmodel", "Datasplits", "Environment"]:
        assert part in text
    assert f"Parametersofmodel{count(Net())}" in text
    assert "model.blocks.1.norm" in text


def test_markup_and_odd_numbers_stay_text(visit, page):
    tab = visit(page("hostile_run"))

    assert tab.text("#curves figcaption b") == MARKUP
    assert "2 not finite" in tab.text("#curves")
    assert MARKUP[:30] in tab.text(".flows svg")
    assert tab.each("img") == []
    assert tab.run(FITS_THE_WINDOW)


def test_markup_stays_text_in_a_pdf(page, tmp_path):
    page("hostile_run")
    samerun.save_report(RESULTS["hostile_run"], tmp_path / "run.pdf")

    assert MARKUP.replace(" ", "") in pdf_text(tmp_path / "run.pdf")
    for sheet in pypdfium2.PdfDocument(tmp_path / "run.pdf"):
        text = sheet.get_textpage()
        assert max(text.get_rect(n)[2] for n in range(text.count_rects())) < sheet.get_width() - 40


def test_a_missing_font_warns(tmp_path):
    with pytest.warns(samerun.SamerunWarning, match="no installed font has 1 of .* \U00016e40"):
        samerun.describe({"name": "é Ж \U00016e40"}).save(tmp_path / "setup.pdf")

    assert "éЖ" in pdf_text(tmp_path / "setup.pdf")


@pytest.mark.parametrize("name", ["empty.html", "empty.pdf"])
def test_empty_runs_and_setups_render(logged, tmp_path, name):
    samerun.Setup().save(tmp_path / name)
    samerun.save_report(samerun.load(logged()), tmp_path / name)

    text = pdf_text(tmp_path / name) if "pdf" in name else (tmp_path / name).read_text()
    assert "Therunholdsnoentries" in text.replace(" ", "")


def test_a_failed_report_leaves_the_file(tmp_path, monkeypatch):
    setup, path = samerun.describe(Net()), tmp_path / "old.pdf"
    path.write_text("old")
    monkeypatch.setitem(sys.modules, "typst", None)

    with pytest.raises(ImportError, match=r"samerun\[pdf\]"):
        setup.save(path)
    with pytest.raises(ValueError, match=r"must end in \.html, \.pdf or \.json"):
        setup.save(tmp_path / "old.docx")

    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("old.pdf", "old")]


def test_a_damaged_run_or_a_full_disk_leaves_the_file(cli, python, trained, tmp_path):
    (tmp_path / "old.html").write_text("old")
    limited = (
        "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (9999, 9999)); import samerun.__main__"
    )
    full = python("-B", "-c", limited, "report", trained, "-o", "old.html")
    shutil.rmtree(trained / "rank-0" / "tensors")
    damaged = cli("report", trained, "-o", "old.html")

    assert (full.returncode, damaged.returncode) == (2, 2)
    assert "old.html" in full.stderr and "is missing" in damaged.stderr
    assert (tmp_path / "old.html").read_text() == "old"
    assert not list(tmp_path.glob(".*"))


def test_parameter_counts_leave_out_buffers_and_repeats():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Sequential(nn.BatchNorm1d(4)), nn.Linear(4, 9))
    model[2].weight = model[0].weight

    layers = overview(samerun.describe(model)).models[0].layers

    assert [layer.parameters for layer in layers] == [count(model), 36, 8, 8, 9]


def test_keras_and_stored_runs_have_counts(watched):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), keras.layers.Dense(2)])
    run = watched(model, lambda model: model(np.ones((5, 3), np.float32)))

    for subject in (samerun.describe(model), samerun.load(run)):
        layers = overview(subject).models[0].layers
        assert [layer.parameters for layer in layers if layer.parameters] == [26, 16, 10]
    assert layers[-1].output == "[5, 2]"
    assert overview(samerun.load(FIXTURE)).models[0].layers[0].parameters == 6


def edges(svg):
    """Read a diagram's arrows back as the rows that they join, and whether they are solid."""
    for path in ET.fromstring(svg).findall("{*}path")[::2]:
        start, end = re.search(r" (\d+).*V(\d+)", path.get("d")).groups()
        yield int(start) // 48, (int(end) + 5) // 48, "stroke-dasharray" not in path.attrib


def test_the_diagram_follows_the_data_and_not_the_order(trained):
    block = overview(samerun.load(trained)).models[0].diagrams[1]
    names = [text.text for text in ET.fromstring(block.svg).findall("{*}text")[::3]]

    found = {(names[start], names[end]): solid for start, end, solid in edges(block.svg)}

    assert block.title == "blocks.0 (Block)"
    assert [edge for edge, solid in found.items() if solid] == [
        ("x", "norm"),
        ("norm", "left"),
        ("left", "act"),
    ]
    assert found["right", "output"] is False


def test_a_long_chain_and_a_long_curve_are_folded(watched):
    def program(model):
        model(batch())
        for number in range(30_000):
            samerun.log("spiky", 1e6 if number == 12_345 else float(number % 7))

    shown = overview(samerun.load(watched(nn.Sequential(*(nn.Tanh() for _ in range(99))), program)))

    assert "82 more calls" in shown.models[0].diagrams[0].svg
    assert len(shown.curves[0].svg) < 100_000
    assert "1e6" in shown.curves[0].svg


def test_lazy_modules_and_frozen_keras_layers_count(watched):
    lazy = nn.Sequential(nn.LazyLinear(3), nn.Linear(3, 2))
    frozen = keras.Sequential(
        [keras.Input((4,)), keras.layers.Dense(3, trainable=False), keras.layers.Dense(2)]
    )

    for model, given in [(lazy, torch.ones(5, 4)), (frozen, np.ones((5, 4), np.float32))]:
        run = watched(model, lambda model, given=given: model(given))
        assert dict(overview(samerun.load(run)).facts)["Parameters of model"] == "23"


def test_a_model_of_one_box_is_drawn_for_one_call(watched):
    run = watched(nn.Linear(4, 4), lambda model: [model(batch() + n) for n in range(3)])

    svg = overview(samerun.load(run)).models[0].diagrams[0].svg

    assert list(edges(svg)) == [(0, 1, True), (1, 2, True)]


def test_equal_outputs_give_no_solid_arrow(watched):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.one, self.other, self.after = nn.ReLU(), nn.ReLU(), nn.Sigmoid()

        def forward(self, x):
            one, _ = self.one(x), self.other(x)
            return self.after(one)

    run = watched(Branches(), lambda model: model(-torch.ones(3)))

    svg = overview(samerun.load(run)).models[0].diagrams[0].svg
    assert [solid for _, end, solid in edges(svg) if end == 3] == [False]
