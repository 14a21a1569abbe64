"""The pytest plugin. Every pytest run imports this file, so it imports next to nothing."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from samerun.recording.recording import Recording


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("samerun").addoption(
        "--samerun-update",
        action="store_true",
        help="rewrite the references of the tests that use the samerun fixture",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "samerun(**options): options of samerun.record and compare")


@pytest.fixture(name="samerun")
def samerun_fixture(request: pytest.FixtureRequest) -> Iterator[Recording]:
    """Record the test, and compare it with the reference stored beside the test file."""
    from samerun.testing.reference import ReferenceCheck

    options: dict[str, Any] = {}
    for marker in reversed(list(request.node.iter_markers("samerun"))):
        options |= marker.kwargs
    update = request.config.getoption("--samerun-update")
    name = ".".join(
        node.name
        for node in request.node.listchain()
        if isinstance(node, pytest.Class | pytest.Item)
    )
    with ReferenceCheck(request.path, name, update, options) as check:
        request.node.samerun_check = check
        yield check.recording


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    # Here and not in the fixture's teardown, where a difference would be an error, not a failure.
    outcome = yield
    check = vars(item).pop("samerun_check", None)
    # A unittest case does not raise: pytest keeps its failure or skip until the report.
    passed = outcome.excinfo is None and not vars(item).get("_excinfo")
    if check is not None and passed and (problem := check.finish()):
        outcome.force_exception(pytest.fail.Exception(problem, pytrace=False))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    # A failed subtest is reported while its test goes on, and must leave no reference either.
    if (yield).get_result().failed:
        vars(item).pop("samerun_check", None)
