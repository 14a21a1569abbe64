"""`samerun component build` and `samerun component run`."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from samerun.core.errors import MissingError, UsageError

if TYPE_CHECKING:
    from samerun.components.component import Component


def component_of(target: str, **options: Any) -> Component:
    """Return the component that `FILE.py:FUNCTION` or a YAML file names."""
    from samerun.components.component import component, load_component

    file, _, name = target.rpartition(":")
    if not file.endswith(".py"):
        if target.endswith(".py"):
            raise UsageError(f"name the function too, as in {target}:train")
        return load_component(target)
    path = Path(file).resolve()
    if not path.is_file():
        raise MissingError(f"{file} does not exist")
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    dotted = ".".join(path.relative_to(root).with_suffix("").parts)
    dotted = dotted if dotted not in sys.modules and "." not in path.stem else "samerun_main"
    sys.path[:0] = [str(root), str(path.parent)]
    spec: Any = importlib.util.spec_from_file_location(dotted, path)
    module = sys.modules[dotted] = importlib.util.module_from_spec(spec)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            spec.loader.exec_module(module)
    except Exception as error:
        raise UsageError(f"importing {file} failed with {type(error).__name__}: {error}") from error
    if not callable(getattr(module, name, None)):
        raise UsageError(f"{file} has no function {name}")
    made: Component = component(getattr(module, name), **options)
    return made


def arguments_of(made: Component, words: tuple[str, ...]) -> dict[str, Any]:
    """Read `NAME=VALUE` words by the types of the component's ports."""
    from samerun.components import runtime
    from samerun.components.interface import pythonic

    ports = {
        key: port
        for port in made.build().interface.parameters
        for key in (pythonic(port.name), port.name)
    }
    arguments = {}
    for word in words:
        name, equals, text = word.partition("=")
        port = ports.get(name) or ports.get(pythonic(name))
        if not equals or port is None or port.name in arguments:
            raise UsageError(
                f"{word!r} must be NAME=VALUE, once for a name among: {', '.join(ports)}"
            )
        try:
            arguments[port.name] = runtime.parse(port.kind, text, port.nullable)
        except ValueError as error:
            raise UsageError(f"{name} must be of type {port.kind}, not {text!r}") from error
    return arguments


@click.group()
def component() -> None:
    """Turn a function into a portable component, or run one."""


@component.command()
@click.argument("target", metavar="FILE.py:FUNCTION")
@click.option(
    "-o", "--output", metavar="FILE", help="Where to write it. The default is to print it."
)
@click.option("--base-image", help="The default is python:X.Y, as this Python.")
@click.option("--package", "packages_to_install", multiple=True, help="A further requirement.")
@click.option("--pickle", "use_code_pickling", is_flag=True, help="Use cloudpickle, not source.")
def build(target: str, output: str | None, **options: Any) -> None:
    """Write a function's component.yaml."""
    made = component_of(target, **options)
    if output is None:
        click.echo(made.to_yaml().encode(), nl=False)
    else:
        made.save(output)


@component.command()
@click.argument("target", metavar="(component.yaml | FILE.py:FUNCTION)")
@click.argument("words", nargs=-1, metavar="[NAME=VALUE]...")
@click.option(
    "--runner", type=click.Choice(["local", "ray"]), default="local", help="Where it runs."
)
@click.option("--address", help="The Ray cluster. The default is RAY_ADDRESS, or a local one.")
@click.option("--package", "packages", multiple=True, help="Run in an environment with this.")
@click.option("--record", metavar="DIR", help="Bring back a samerun run.")
@click.option("--cache", is_flag=True, help="Reuse a result for the same code and inputs.")
@click.option("--timeout", type=float, metavar="SECONDS", help="Stop a task that takes longer.")
@click.option("--without-image", is_flag=True, help="Run another tool's command on this machine.")
def run(target: str, words: tuple[str, ...], packages: tuple[str, ...], **settings: Any) -> int:
    """Run a component, and print its outputs as one JSON object."""
    from samerun.components import runtime
    from samerun.components.errors import ComponentError

    made = component_of(target).using(packages=packages or None, output_to_stderr=True, **settings)
    interface, arguments = made.build().interface, arguments_of(made, words)
    try:
        result = made.run(**arguments)
    except ComponentError as error:
        click.echo(error, err=True)
        return 1
    outputs = {
        port.name: arguments[port.name] for port in interface.parameters if port.kind == "output"
    }
    values = runtime.outputs(interface.for_runtime(), result)
    outputs |= {port.name: value for port, value in zip(interface.results, values, strict=True)}
    click.echo(json.dumps(outputs, default=runtime.plain))
    return 0
