"""Kubeflow's own names for making components, with the arguments that its users know."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from samerun.components.component import OVERRIDES, Component, component
from samerun.components.interface import pythonic
from samerun.components.kfp_step import to_kfp

F = TypeVar("F", bound=Callable[..., Any])
Names = Sequence[str] | None
File = str | os.PathLike[str]


def python_component(
    name: str,
    description: str | None = None,
    base_image: str | None = None,
    target_component_file: File | None = None,
) -> Callable[[F], F]:
    """Override a function's name, description, image and YAML file as a component."""

    def decorate(func: F) -> F:
        overrides = {
            "name": name,
            "description": description,
            "base_image": base_image,
            "file": target_component_file,
        }
        setattr(func.plain_function if isinstance(func, Component) else func, OVERRIDES, overrides)
        return func

    return decorate


def func_to_component_text(
    func: Callable[..., Any],
    extra_code: str = "",
    base_image: str | None = None,
    modules_to_capture: Names = None,
    use_code_pickling: bool = False,
    packages_to_install: Names = None,
) -> str:
    """Return a function's component.yaml."""
    return _made(
        func, extra_code, base_image, modules_to_capture, use_code_pickling, packages_to_install
    ).to_yaml()


def func_to_component_file(
    func: Callable[..., Any],
    output_component_file: File,
    base_image: str | None = None,
    extra_code: str = "",
    modules_to_capture: Names = None,
    use_code_pickling: bool = False,
    packages_to_install: Names = None,
) -> None:
    """Write a function's component.yaml."""
    _made(
        func, extra_code, base_image, modules_to_capture, use_code_pickling, packages_to_install
    ).save(output_component_file)


def func_to_container_op(
    func: Callable[..., Any],
    output_component_file: File | None = None,
    base_image: str | None = None,
    extra_code: str = "",
    modules_to_capture: Names = None,
    use_code_pickling: bool = False,
    packages_to_install: Names = None,
) -> Callable[..., Any]:
    """Return a task factory with the function's signature, for kfp pipelines."""
    made = _made(
        func, extra_code, base_image, modules_to_capture, use_code_pickling, packages_to_install
    )
    spec = made.build()
    if file := output_component_file or getattr(made.plain_function, OVERRIDES, {}).get("file"):
        made.save(file)
    step = functools.cache(lambda: to_kfp(spec, {}))
    inputs = [port.name for port in spec.interface.parameters if port.kind != "output"]

    @functools.wraps(made.plain_function, updated=())
    def factory(*args: Any, **kwargs: Any) -> Any:
        given = dict(**dict(zip(inputs[: len(args)], args, strict=True)), **kwargs)
        lowered = not hasattr(step(), "python_func")  # as kfp does to the ports of YAML
        return step()(
            **{pythonic(name) if lowered else name: value for name, value in given.items()}
        )

    return factory


def _made(
    func: Callable[..., Any],
    extra_code: str,
    image: str | None,
    modules: Names,
    pickling: bool,
    packages: Names,
) -> Component:
    made: Component = component(
        func,
        extra_code=extra_code,
        base_image=image,
        modules_to_capture=modules,
        use_code_pickling=pickling,
        packages_to_install=packages,
    )
    return made
