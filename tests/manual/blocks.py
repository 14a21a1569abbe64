"""The code blocks of a Markdown page, and running them as a reader would.

docs/architecture.md says how to write a block. Libraries such as Sybil and Scrut run one language
each, and cannot tell a figure that moves with the processor from a wrong one.
"""

import math
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

RUNNABLE = ("console", "python", "sh")
DATA = ("json", "text", "yaml")
FILE_NAME = re.compile(r"# ([\w/-]+\.(?:py|yaml))\n")
NOT_RUN = re.compile(r"<!-- not run: (.+) -->\s*")
FIGURE = re.compile(r"(\d+\.\d+(?:e[+-]\d+)?|\d+e[+-]\d+)")
ROUNDING = 1e-5


@dataclass
class Block:
    place: str
    language: str
    text: str
    not_run: str | None = None
    """The reason in a comment before the block."""
    prints: str | None = None
    """For Python, the `text` block that follows it."""

    @property
    def file(self):
        """The name in a first line such as `# train.py`."""
        named = FILE_NAME.match(self.text)
        return named and named[1]

    @property
    def commands(self):
        """Each shell command, and the output that is shown for it or None."""
        if self.language == "sh":
            lines = self.text.replace("\\\n", " ").splitlines()
            return [(line, None) for line in lines if line.strip() and not line.startswith("#")]
        if self.language != "console":
            return []
        before, *parts = re.split(r"(?m)^\$ ", self.text)
        assert not before, f"{self.place}: a console block starts with `$ `"
        return [re.fullmatch(r"(?s)(.*?)(?<!\\)\n(.*)", part).groups() for part in parts]


def read_blocks(page):
    tokens = MarkdownIt().parse(Path(page).read_text())
    blocks = []
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type not in ("fence", "code_block"):
            continue
        if token.info == "text" and before and before.info == "python":
            blocks[-1].prints = token.content
            continue
        marked = before and before.type == "html_block" and NOT_RUN.fullmatch(before.content)
        place = f"{Path(page).name}:{token.map[0] + 1}"
        blocks.append(Block(place, token.info, token.content, marked[1] if marked else None))
    return blocks


def matches(shown, printed):
    """Return whether `printed` is what a page shows.

    `...` stands for any text in its line or, alone in a line, for any number of lines. Figures
    with a point or an exponent move with the processor: they may be 2% off, or both be rounding.
    """
    shown, printed = ([line.rstrip() for line in text.splitlines()] for text in (shown, printed))
    reached = {0}
    for line in shown:
        if line.strip() == "...":
            reached = set(range(min(reached), len(printed) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(printed) and _same(line, printed[n])}
        if not reached:
            return False
    return len(printed) in reached


def _same(shown, printed):
    parts = FIGURE.split(shown)
    texts = (re.escape(text).replace(re.escape("..."), ".*?") for text in parts[::2])
    found = re.fullmatch(r"(\d+(?:\.\d+)?(?:e[+-]\d+)?)".join(texts), printed)
    return bool(found) and all(
        math.isclose(a, b, rel_tol=0.02) or max(a, b) < ROUNDING
        for a, b in zip(map(float, parts[1::2]), map(float, found.groups()), strict=True)
    )


def run_page(page, folder, environment):
    """Run a page's blocks in order, in `folder`. Fail with all that went otherwise than shown."""

    def run(block, command, shown):
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", command], cwd=folder, env=environment, text=True,
            stdin=subprocess.DEVNULL, capture_output=True, timeout=600,
        )  # fmt: skip
        # Only shown text can say that a command was meant to fail.
        may_fail = block.language == "console" and shown.replace("...", "").strip()
        agrees = shown is None or any(
            matches(shown, printed) for printed in (done.stdout, done.stderr + done.stdout)
        )
        if not agrees or (done.returncode and not may_fail):
            problems.append(
                f"{block.place}: `{command}` ended with {done.returncode}, and printed\n"
                + done.stderr
                + done.stdout
            )

    problems = []
    for block in read_blocks(page):
        if block.file:
            (folder / block.file).parent.mkdir(parents=True, exist_ok=True)
            (folder / block.file).write_text(block.text)
        elif block.not_run:
            continue
        elif block.language == "python":
            (folder / "example.py").write_text(block.text)
            run(block, "python example.py", block.prints)
        else:
            for command, shown in block.commands:
                run(block, command, shown)
    if problems:
        raise AssertionError("\n".join(problems))
