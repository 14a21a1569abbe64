"""Write api.md from the docstrings, and commands.md from the commands' options.

The pages are committed, so that they can be read in the repository. `make docs` runs this.
"""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import click
from docstring_parser import google

import samerun
from samerun.cli.main import samerun as command_line

NOTICE = "<!-- docs/generate.py writes this page from the source. Run `make docs` to update it. -->"
AS_WRITTEN = "<!-- fmt: off -->"
"""Keeps ruff from changing the quotes in an example, which would put the page out of date."""
WIDTH = 100
INTERNAL = {
    "Recording": "forked is_checked leave_out_of_setup resume watch_everything watch_whole_program",
    "Run": "has_step read_step read_stretches setup_of why_cut_short",
}
"""Members that only samerun's own packages use."""


def api():
    """Return the page of the names that samerun exports. test_docstrings.py runs its examples."""
    groups = {"Functions": [], "Classes": [], "Errors and warnings": []}
    functions, classes, errors = groups.values()
    for name in sorted(samerun.__all__, key=str.lower):
        value = getattr(samerun, name)
        is_error = inspect.isclass(value) and issubclass(value, BaseException)
        (errors if is_error else classes if inspect.isclass(value) else functions).append(name)
    parts = ["# Python API", NOTICE, AS_WRITTEN, "Each name is in the package `samerun`."]
    anchors = []
    for title, names in groups.items():
        for name in names:  # as on GitHub, `Health` after `health` gets a number
            anchors.append(name.lower() + "-1" * (name.lower() in anchors))
        links = (f"[`{n}`](#{a})" for n, a in zip(names, anchors[-len(names) :], strict=True))
        parts.append(f"**{title}:** {', '.join(links)}")
    for title, names in groups.items():
        parts.append(f"## {title}")
        for name in names:
            parts += [f"### `{name}`", *_described(name, getattr(samerun, name))]
    return "\n\n".join(parts) + "\n"


def _described(name, value):
    if name != value.__name__:
        yield f"Another name for [`{value.__name__}`](#{value.__name__.lower()})."
        return
    text, _, example = inspect.getdoc(value).partition("\nExample:\n")
    if inspect.isfunction(value):
        yield f"```text\n{_signature(name, value)}\n```"
    elif "\nArgs:" in text and _has_source(value.__init__):
        yield f"```text\n{_signature(name, value.__init__, is_method=True)}\n```"
    yield from _docstring(text)
    yield f"```pycon\n{textwrap.dedent(example)}\n```"
    for key, member in vars(value).items() if inspect.isclass(value) else ():
        function = getattr(member, "__func__", member)
        if key.startswith("_") or key in INTERNAL.get(name, "").split():
            continue
        if isinstance(member, property) and member.__doc__ and f"    {key}:" not in text:
            yield from _docstring(f"**`{key}`**: {inspect.getdoc(member)}")
        elif _has_source(function) and function.__doc__:
            call = _signature(key, function, not isinstance(member, staticmethod), brief=True)
            yield from _docstring(f"**`{call}`**: {inspect.getdoc(function)}")


def _docstring(text):
    parsed = google.parse(text)
    yield re.sub(r"docs/(\w+\.md)", r"[\1](\1)", parsed.description.strip())
    for kind, title in (("param", "Argument"), ("attribute", "Attribute")):
        if items := [item for item in parsed.params if item.args[0] == kind]:
            yield _table(title, "Meaning", [(f"`{i.arg_name}`", i.description) for i in items])


def _has_source(function):
    return (
        inspect.isfunction(function)
        and Path(inspect.unwrap(function).__code__.co_filename).is_file()
    )


def _signature(name, function, is_method=False, brief=False):
    """Give it as the source has it, which is the same on every Python. `brief` drops the types."""
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    del (node.args.posonlyargs or node.args.args)[:is_method]
    for one in ast.walk(node.args):
        if brief and isinstance(one, ast.arg):
            one.annotation = None
    returns = "" if brief or node.name == "__init__" else f" -> {ast.unparse(node.returns)}"
    arguments = ast.unparse(node.args) if brief else ast.unparse(node.args).replace("=", " = ")
    whole = f"{name}({arguments}){returns}"
    if brief or len(whole) <= WIDTH:
        return whole
    lines = [""]
    for piece in arguments.split(", "):
        lines[-1] += piece + ", "
        if all(lines[-1].count(a) == lines[-1].count(b) for a, b in ("[]", "()")):
            lines.append("")
    return "\n".join([f"{name}(", *(f"    {line.rstrip()}" for line in lines[:-1]), f"){returns}"])


def commands():
    """Return the page of the commands, which says what their `--help` says."""
    contexts = list(_contexts(click.Context(command_line, info_name="samerun")))
    rows = [
        (
            f"[`{one.command_path}`](#{one.command_path.replace(' ', '-')})",
            one.command.get_short_help_str(200),
        )
        for one in contexts
    ]
    parts = ["# Commands", NOTICE, _table("Command", "Does", rows)]
    parts.append(
        "`python -m samerun` is the same as `samerun`. Each command takes `--help`. An error "
        "prints one line, and exits with 2."
    )
    for context in contexts:
        command = context.command
        usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
        options = [
            (
                f"`{one.get_help_record(context)[0]}`",
                one.help + " Required." * one.required + " Repeatable." * one.multiple,
            )
            for one in command.params
            if isinstance(one, click.Option) and not one.hidden
        ]
        parts += [
            f"## `{context.command_path}`",
            f"```text\nUsage: {usage}\n```",
            inspect.cleandoc(command.help),
            _table("Option", "Meaning", options),
        ]
    return "\n\n".join(parts) + "\n"


def _contexts(context):
    if not isinstance(context.command, click.Group):
        yield context
        return
    for name, command in context.command.commands.items():
        yield from _contexts(click.Context(command, context, name))


def _table(left, right, rows):
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    return "\n".join([f"| {left} | {right} |", "|---|---|", *(f"| {a} | {b} |" for a, b in cells)])


PAGES = {"api.md": api, "commands.md": commands}

if __name__ == "__main__":
    for file, make in PAGES.items():
        Path(__file__).with_name(file).write_text(make())
