import doctest
import inspect
import re

import pytest

import samerun


@pytest.mark.parametrize("name", samerun.__all__)
@pytest.mark.framework
def test_a_public_name_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = inspect.getdoc(getattr(samerun, name))
    examples = doctest.DocTestParser().get_doctest(text, {"samerun": samerun}, name, None, 0)

    assert examples.examples
    assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples).failed


@pytest.mark.parametrize(
    "name", [name for name in samerun.__all__ if inspect.isfunction(getattr(samerun, name))]
)
def test_a_public_function_names_its_arguments(name):
    function = getattr(samerun, name)
    listed = inspect.getdoc(function).partition("Args:")[2].partition("Example:")[0]

    for argument in inspect.signature(function).parameters:
        assert re.search(rf"\b{argument}\b[\w, ]*:", listed), argument
