"""Moving about in the page of a comparison, in each browser."""

import pytest
from browsers import FITS_THE_WINDOW


def chosen(tab):
    return tab.one("#view", "view => view.selectedOptions[0].text"), tab.text("#detail h3")


def test_an_exact_match_comes_first(visit, page):
    tab = visit(page("many_layers"))
    assert tab.text("#detail h3") == "layers.20.output"

    tab.type("/", "layers.2", "Enter")

    assert tab.text("#detail h3") == "layers.2.output"
    assert tab.each("[aria-level='3'] .mono") == ["2", "21", "20"]


def test_the_keyboard_reaches_an_entry(visit, page):
    tab = visit(page("failing"))

    tab.type("/", "blocks.0.left", "Enter", "Home", "Down", "Right", "Right", "Right", "Enter")
    assert tab.text("#detail h3") == "blocks.0.left.input.input"

    tab.type("Left", "Left")
    assert len(tab.each("[role=treeitem]")) == 4
    assert tab.run("() => document.activeElement.ariaExpanded") == "false"


def test_the_address_holds_the_choice_for_a_link_and_the_back_button(visit, page):
    tab = visit(page("failing"))
    start = chosen(tab)

    tab.click("#steps svg", at=(0.97, 0.3))
    assert tab.address() == "#step=2&module=blocks.1.norm&entry=blocks.1.norm.output&kind=output"
    tab.fill("#search", "head weight")
    assert tab.text("#matches").startswith("2 of ")
    tab.click("[role=treeitem]", "gradient of weight")
    link = tab.address()
    assert chosen(tab) == ("step 2", "gradient of head.weight")

    tab.go(-1)
    assert chosen(tab) == ("step 2", "blocks.1.norm.output")
    tab.go(-1)
    assert chosen(tab) == start == ("step 0", "blocks.1.norm.output")
    tab.go(1)
    tab.follow("#setup")
    assert chosen(tab) == ("step 2", "blocks.1.norm.output")

    tab = visit(page("failing"), link)
    assert chosen(tab) == ("step 2", "gradient of head.weight")
    assert tab.in_sight("#detail h3")
    tab.follow("#step=0&module=blocks")
    assert chosen(tab) == start
    tab.follow("#step=x")
    assert "does not hold the entries of step x" in tab.text("#notice")


@pytest.mark.parametrize("width", [1280, 390])
def test_the_chosen_panel_comes_into_sight(visit, page, width):
    tab = visit(page("failing"), width=width, height=560)
    assert not tab.in_sight("#detail h3")
    assert tab.run(FITS_THE_WINDOW)
    assert tab.box("#order .up")["height"] > 10  # the text has not shrunk with the chart

    tab.click("#order svg", at=(0.97, 0.2))
    assert tab.text("#detail h3") != "blocks.1.norm.output"
    assert tab.in_sight("#detail h3")

    tab.click("#to-lead")
    assert tab.in_sight("#detail h3") and tab.in_sight("[aria-selected=true]")
    tab.run("() => scrollBy(0, 300)")
    tab.click("[role=treeitem]", "gradient of output")
    assert tab.in_sight("#detail h3")


def test_a_deep_culprit_stays_in_sight(visit, page):
    tab = visit(page("nested"))

    assert tab.box("#tree .tag")["right"] < tab.box("#tree")["right"]
