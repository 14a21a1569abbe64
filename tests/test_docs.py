"""The manual against the product. docs/architecture.md says how to write a block that runs here."""

import json
import os
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import click
import pytest
import yaml
from manual import forking
from manual.blocks import DATA, RUNNABLE, read_blocks, run_page

import samerun
from samerun.cli.main import samerun as command_line

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
MOST_NOT_RUN = 8
GENERATED = runpy.run_path(str(ROOT / "docs" / "generate.py"))["PAGES"]
OF_NO_COMMAND = {"--hftoken", "--set", "--kebab-case", "--samerun-update"}


def runs_something(page):
    return any(block.language in RUNNABLE and not block.not_run for block in read_blocks(page))


def named(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


@pytest.fixture(scope="session")
def commands():
    """The folder of `python` and `samerun`. With SAMERUN_NO_FORK=1 they are the real ones."""
    if os.environ.get("SAMERUN_NO_FORK"):
        yield os.path.dirname(sys.executable)
    else:
        with forking.commands() as folder:
            yield folder


@pytest.fixture
def environment(commands, loopback):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    torchrun = {"MASTER_ADDR": "127.0.0.1", "LOCAL_ADDR": "127.0.0.1", "MASTER_PORT": port}
    git = {"NAME": "test", "EMAIL": "test@example.com"}
    return {
        **os.environ,
        **loopback,
        **{f"PET_{name}": value for name, value in torchrun.items()},
        **{f"GIT_{who}_{name}": git[name] for who in ("AUTHOR", "COMMITTER") for name in git},
        "GLOO_SOCKET_IFNAME": "lo",
        "PATH": os.pathsep.join([commands, os.path.dirname(sys.executable), os.environ["PATH"]]),
    }


@pytest.mark.parametrize("page", [*filter(runs_something, PAGES)], ids=named)
@pytest.mark.framework
def test_a_page_runs_as_shown(page, tmp_path, environment):
    shutil.copytree(ROOT / "examples", tmp_path / "reader" / "examples")

    run_page(page, tmp_path / "reader", environment)


@pytest.mark.parametrize("page", PAGES, ids=named)
def test_every_block_is_run_or_is_data(page):
    blocks = read_blocks(page)

    for number, block in enumerate(blocks):
        if block.language == "pycon" and page.name == "api.md":
            continue  # test_docstrings.py runs these
        assert block.language in RUNNABLE + DATA, f"{block.place}: `{block.language}` is not run"
        if block.file:
            later = "".join(other.text for other in blocks[number + 1 :])
            assert Path(block.file).stem in later, f"{block.place}: nothing uses {block.file}"
        if block.language == "text":
            assert not re.search(r"(?m)^(\$|samerun|python|pip|make|import) ", block.text), (
                f"{block.place}: this is code, so give its language"
            )
        elif block.language in DATA:
            (json.loads if block.language == "json" else yaml.safe_load)(block.text)


def test_the_few_blocks_that_cannot_run_here_are_well_formed():
    blocks = [block for page in PAGES for block in read_blocks(page) if block.not_run]

    assert len(blocks) <= MOST_NOT_RUN
    for block in blocks:
        if block.language == "python":
            compile(block.text, block.place, "exec")
        for command, _ in block.commands:
            words = shlex.split(command, comments=True)
            if words[0] == "make":
                subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
            elif "samerun" in words[:-1]:
                found, rest = subcommand(words[words.index("samerun") + 1 :])
                found.make_context(block.place, rest)


def subcommand(words):
    found = command_line
    while isinstance(found, click.Group) and words:
        found, words = found.commands[words[0]], words[1:]
    return found, words


def flags(command):
    inner = command.commands.values() if isinstance(command, click.Group) else ()
    return {"--help", *(name for one in command.params for name in one.opts)}.union(
        *map(flags, inner)
    )


@pytest.mark.parametrize("page", PAGES, ids=named)
def test_a_flag_in_the_text_exists(page):
    """Those of scripts and of other tools are told apart by the word that the text starts with."""
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    scripts = [*ROOT.glob("benchmarks/*.py"), *ROOT.glob("examples/*.py")]
    others = set(re.findall(r"--[a-z-]+", "".join(path.read_text() for path in scripts)))

    for code in re.findall(r"`([^`]+)`", prose):
        words = code.removeprefix("samerun ").split()
        used = {word for word in words if re.fullmatch(r"--[a-z][a-z-]*", word)}
        if words[0] in command_line.commands:
            assert used <= flags(command_line.commands[words[0]]), code
        elif words[0] in used:
            assert words[0] in flags(command_line) | others | OF_NO_COMMAND, code


def test_every_public_name_is_in_the_written_pages():
    manual = "".join(page.read_text() for page in PAGES if page.name not in GENERATED)

    for name in samerun.__all__:
        assert re.search(rf"[`.@]{name}\b", manual), name


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_page_is_up_to_date(name):
    assert (ROOT / "docs" / name).read_text() == GENERATED[name](), "run `python docs/generate.py`"


def test_the_readme_opens_with_the_demo():
    ((command, _),) = read_blocks(ROOT / "README.md")[0].commands

    for word in shlex.split(command)[1:]:
        assert word.removeprefix("python") in (ROOT / "Makefile").read_text()


LINKS = {
    "whole": "[a](page.md#a-part) [b](#a-part) [c](../README.md#documentation) [d](conf.py)",
    "broken": "[a](lost1.md) [b](../README.md#lost2) [c](#lost3) [d](../lost4.py) ![e](lost5.png)",
}


@pytest.mark.parametrize("links", LINKS)
@pytest.mark.framework
def test_a_broken_link_or_anchor_fails_the_site(links, script, python, tmp_path):
    table = "| For | Pages |\n|---|---|\n| All | [A](docs/page.md) |\n"
    script(f"# Home\n\n## Documentation\n\n{table}", "README.md")
    script(f"# A page\n\n## A part\n\n{LINKS[links]}\n", "docs/page.md")
    shutil.copy(ROOT / "docs" / "conf.py", tmp_path / "docs")
    words = re.search(r"sphinx-build (.*)", (ROOT / "Makefile").read_text())[1].split()

    done = python("-m", "sphinx", *words)

    assert done.returncode == (links == "broken"), done.stderr
    assert all(lost in done.stderr for lost in re.findall(r"lost\d", LINKS[links]))
    assert (tmp_path / "build" / "docs" / "index.html").is_file()
