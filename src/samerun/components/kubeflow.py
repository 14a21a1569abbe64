"""Kubeflow's own names for making components, with the arguments that its users know."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from samerun.components.component import OVERRIDES, Component, component, overrides_of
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
    """Return a decorator that sets how a function appears once it is made a component.

    The function stays a plain function. `component` and the `func_to_...` calls read the settings.

    Args:
        name: The component's name.
        description: Its description. The default comes from the function's docstring.
        base_image: Its container image. Naming a different one later raises `BuildError`.
        target_component_file: Where `func_to_container_op` writes the YAML, unless it is given
            a file itself.

    Example:
        >>> @samerun.python_component("Doubler", description="Doubles a number.")
        ... def double(x: int) -> int:
        ...     return 2 * x
        >>> samerun.func_to_component_text(double).splitlines()[:2]
        ['name: Doubler', 'description: Doubles a number.']
    """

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
    """Return the text of a Kubeflow component.yaml that runs a function.

    Args:
        func: The function. Define it in a file or a notebook cell, so that its source can be read.
        extra_code: Source that runs before the function.
        base_image: The container image. The default is `python:X.Y`, with this Python's version.
        modules_to_capture: With `use_code_pickling`, the names of the modules whose code is
            pickled. The default is the function's own.
        use_code_pickling: Ship a cloudpickle in place of source, for the same Python version only.
        packages_to_install: pip requirements, beside those that are found in the code.

    Example:
        >>> def add_one(x: int) -> int:
        ...     return x + 1
        >>> print(samerun.func_to_component_text(add_one, base_image="python:3.12"))
        name: Add one
        ...
        outputs:
        - name: Output
          type: Integer
        implementation:
          container:
            image: python:3.12
        ...
    """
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
    """Write a Kubeflow component.yaml that runs a function.

    Args:
        func: The function. Define it in a file or a notebook cell, so that its source can be read.
        output_component_file: The file to write.
        base_image: The container image. The default is `python:X.Y`, with this Python's version.
        extra_code: Source that runs before the function.
        modules_to_capture: With `use_code_pickling`, the names of the modules whose code is
            pickled. The default is the function's own.
        use_code_pickling: Ship a cloudpickle in place of source, for the same Python version only.
        packages_to_install: pip requirements, beside those that are found in the code.

    Example:
        >>> def add_one(x: int) -> int:
        ...     return x + 1
        >>> samerun.func_to_component_file(add_one, "add_one.yaml")
        >>> samerun.load_component("add_one.yaml").run(x=2)
        3
    """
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
    """Return a function that adds `func` as a step to a kfp pipeline, each time it is called.

    It takes the same inputs as `func`, and returns the kfp task. Calling it needs the `kfp` extra.

    Args:
        func: The function. Define it in a file or a notebook cell, so that its source can be read.
        output_component_file: If given, the component's YAML is also written there.
        base_image: The container image. The default is `python:X.Y`, with this Python's version.
        extra_code: Source that runs before the function.
        modules_to_capture: With `use_code_pickling`, the names of the modules whose code is
            pickled. The default is the function's own.
        use_code_pickling: Ship a cloudpickle in place of source, for the same Python version only.
        packages_to_install: pip requirements, beside those that are found in the code.

    Example:
        >>> from kfp import dsl
        >>> def add_one(x: int) -> int:
        ...     return x + 1
        >>> add_one_op = samerun.func_to_container_op(add_one)
        >>> @dsl.pipeline
        ... def add_two(x: int):
        ...     add_one_op(add_one_op(x).output)
        >>> sorted(add_two.pipeline_spec.root.dag.tasks)
        ['add-one', 'add-one-2']
    """
    made = _made(
        func, extra_code, base_image, modules_to_capture, use_code_pickling, packages_to_install
    )
    spec = made.build()
    if file := output_component_file or overrides_of(made.plain_function)["file"]:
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
