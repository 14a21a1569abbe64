"""A component, and the ways to make one."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from samerun.components import graph_runs, loading, process, spec
from samerun.components.errors import ArgumentError, BuildError, ComponentError
from samerun.components.interface import read_interface
from samerun.components.program import PYTHON, build_program
from samerun.components.tasks import Execute, Settings, Task
from samerun.core.errors import UsageError, warn
from samerun.report.progress import progress_bar
from samerun.storage.documents import replacing

OVERRIDES = "_component_overrides"
"""The attribute in which `python_component` leaves its arguments."""
_KUBEFLOW_ATTRIBUTES = {
    "name": "_component_human_name",
    "description": "_component_description",
    "base_image": "_component_base_image",
    "file": "_component_target_component_file",
}
_RAY_TASKS_IN_FLIGHT = 256

Call = Task | graph_runs.GraphCall


def overrides_of(function: object) -> dict[str, Any]:
    """Return what `python_component`, samerun's or Kubeflow's, has noted on a function."""
    own = getattr(function, OVERRIDES, {})
    return {k: own.get(k) or getattr(function, n, None) for k, n in _KUBEFLOW_ATTRIBUTES.items()}


class Component:
    """A function that can also run in a fresh process, on Ray, or as a Kubeflow step.

    Make one with `samerun.component` or `samerun.load_component`, not with this constructor.
    Calling it calls the function here, as usual. The function's code is captured anew at each
    `run`, `map` or `save`, so helpers may be defined after it, and constants may change.

    Attributes:
        plain_function: The function that it was made from. One loaded from YAML has none.

    Example:
        >>> @samerun.component
        ... def double(x: int) -> int:
        ...     return 2 * x
        >>> double(1)  # in this process
        2
        >>> double.using(timeout=60).map(x=[2, 3])  # each in a fresh process
        [4, 6]
    """

    def __init__(
        self, build: Callable[[], spec.Spec], function: Callable[..., Any] | None = None
    ) -> None:
        self._build, self._function, self._settings = build, function, Settings()
        if function is not None:
            functools.update_wrapper(self, function, updated=())

    @property
    def plain_function(self) -> Callable[..., Any]:
        """The function that it was made from."""
        if self._function is None:
            raise UsageError("a component loaded from YAML has no function to call; use run()")
        return self._function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.plain_function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.plain_function,)

    def build(self) -> spec.Spec:
        """Capture the code now, or raise `BuildError`."""
        return self._build()

    def using(self, **settings: Any) -> Component:
        """Return the same component with other settings for `run` and `map`.

        Args:
            **settings: Any of those below. The rest keep their values.
                runner: `"local"` for a subprocess, which is the default, or `"ray"`.
                packages: pip requirements. Tasks run in a virtual environment that has them.
                python: The Python of an existing environment, to run tasks in as it is.
                record: A folder to record the task into, as `samerun.record` would. `map`
                    makes a numbered folder in it for each task.
                cache: True or a folder. Reuse a result until the code, the package versions
                    or the inputs change.
                timeout: The seconds that each task may take.
                retries: Further tries after a crash or a lost worker, not after an exception.
                    The default is 0 locally, and 3 on Ray.
                address: The Ray cluster. The default is `RAY_ADDRESS`, or else a local one.
                cpus, gpus: What each task needs. Locally, `cpus` sets how many run at once.
                without_image: Run the command of another tool's component on this machine,
                    outside its container image.
                output_to_stderr: Send the task's standard output to standard error.
        """
        if unknown := settings.keys() - {field.name for field in dataclasses.fields(Settings)}:
            raise UsageError(f"using() has no setting {min(unknown)}")
        other = Component(self._build, self._function)
        other._settings = dataclasses.replace(self._settings, **settings)
        return other

    def to_yaml(self) -> str:
        """Return the text of component.yaml."""
        return spec.to_yaml(self.build())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the component as Kubeflow YAML. A failure leaves an existing file as it was.

        Args:
            path: The file to write, such as `component.yaml`. Missing folders are made.
        """
        text = self.to_yaml()
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(path)) as temporary:
            temporary.write_text(text, encoding="utf-8")

    def to_kfp(self, **options: Any) -> Any:
        """Return a step for a kfp 2 pipeline. Needs the `kfp` extra.

        Args:
            **options: Passed on to `kfp.dsl.component`.
        """
        from samerun.components.kfp_step import to_kfp

        return to_kfp(self.build(), options)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run in a fresh process, and return the outputs. A failure raises `ComponentError`.

        Args:
            *args, **kwargs: The function's arguments. Give a path for each `InputFile` and
                `OutputFile`.
        """
        built, record = self._runnable(), self._settings.record
        task = self._call(
            built, built.interface.bind(args, kwargs), Path(record) if record else None
        )
        execute, cancel = self._runner()
        try:
            return task.run(execute)
        except KeyboardInterrupt:
            cancel()
            raise

    def map(self, /, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        """Run many calls in parallel, and return their results in order.

        If any fails, `ComponentError` is raised once all have ended. Its `results` has the rest.

        Args:
            *args, **kwargs: A list for each of the function's arguments, all of one length.
                Call number `n` gets item `n` of each.
        """
        built, record = self._runnable(), self._settings.record
        columns = built.interface.bind(args, kwargs)
        for name, column in columns.items():
            if not isinstance(column, list | tuple | range):
                raise ArgumentError(f"map takes a list for {name}, not a {type(column).__name__}")
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) != 1:
            raise ArgumentError(f"map takes lists of equal length, not {lengths}")
        tasks = [
            self._call(
                built,
                dict(zip(columns, row, strict=True)),
                Path(record, str(n)) if record else None,
            )
            for n, row in enumerate(zip(*columns.values(), strict=True))
        ]
        paths = [path for task in tasks for path in task.outputs.values()]
        if len(set(paths)) < len(paths):
            raise ArgumentError("two tasks of the map would write the same output file")
        results = self._run_all(built.interface.name, tasks) if tasks else []
        if failed := [n for n, result in enumerate(results) if isinstance(result, ComponentError)]:
            error = ComponentError(
                f"{len(failed)} of {len(tasks)} tasks failed. Task "
                f"{failed[0]}: {results[failed[0]]}"
            )
            error.results = results
            raise error
        return results

    def _call(self, built: spec.Spec, arguments: dict[str, Any], record: Path | None) -> Call:
        if built.graph is None:
            return Task(built, self._settings, arguments, record)
        return graph_runs.GraphCall(built, self._settings, arguments)

    def _run_all(self, name: str, tasks: list[Call]) -> list[Any]:
        execute, cancel = self._runner()
        local = max(1, int((os.cpu_count() or 1) / (self._settings.cpus or 1)))
        pool = ThreadPoolExecutor(_RAY_TASKS_IN_FLIGHT if self._settings.runner == "ray" else local)
        with progress_bar(name) as progress, pool:
            futures = [pool.submit(task.run, execute) for task in tasks]
            try:
                for done, _ in enumerate(as_completed(futures), 1):
                    if progress is not None:
                        progress(done / len(tasks))
            except KeyboardInterrupt:
                pool.shutdown(wait=False, cancel_futures=True)
                cancel()
                raise
        return [
            f.exception() if isinstance(f.exception(), ComponentError) else f.result()
            for f in futures
        ]

    def _runnable(self) -> spec.Spec:
        built, settings = graph_runs.resolved(self.build()), self._settings
        if built.graph is not None and settings.record:
            raise UsageError("a graph is not recorded; record one of its components")
        if foreign := graph_runs.containers_in(built):
            images = ", ".join(dict.fromkeys(one.image for one in foreign))
            if not settings.without_image:
                raise UsageError(
                    f"{built.interface.name} needs the image {images}. "
                    "To run its command on this "
                    "machine all the same, pass --without-image (without_image=True)."
                )
            if settings.runner != "local" or settings.record:
                raise UsageError("another tool's component runs only locally, and is not recorded")
            warn(f"running {built.interface.name} on this machine, without its image {images}")
        return built

    def _runner(self) -> tuple[Execute, Callable[[], object]]:
        settings = self._settings
        if settings.runner == "local":
            return process.execute, process.cancel
        from samerun.components.ray_runner import RayRunner

        runner = RayRunner(
            settings.address, settings.cpus, settings.gpus, settings.attempts_after_a_crash
        )
        return runner.execute, runner.cancel


def component(
    func: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    base_image: str | None = None,
    packages_to_install: Sequence[str] | None = None,
    extra_code: str = "",
    use_code_pickling: bool = False,
    modules_to_capture: Sequence[str] | None = None,
) -> Any:
    """Make a function a `Component`, which can run in a fresh process, on Ray or on Kubeflow.

    Use it as `@component`, `@component(...)` or `component(func)`. The function takes along the
    helpers, constants and imports that it uses. Its source must be readable, so define it in a file
    or a notebook cell. Its annotations give the types of the inputs and outputs.

    Args:
        func: The function.
        name: The component's name. By default `train_model` is named "Train model".
        description: Its description. The default comes from the function's docstring.
        base_image: The container image for Kubeflow. The default is `python:X.Y`, with the
            version of this Python.
        packages_to_install: pip requirements, beside the installed packages that the function
            uses, which are pinned for you.
        extra_code: Source that runs first. Names that it defines replace those of the function's
            module.
        use_code_pickling: Ship a cloudpickle in place of source. It needs the `pickle` extra,
            and runs only on the same Python version.
        modules_to_capture: With `use_code_pickling`, the names of the modules whose code is
            pickled. The default is the function's own.

    Example:
        >>> FACTOR = 3
        >>> @samerun.component(base_image="python:3.11")
        ... def scale(x: int) -> int:
        ...     return FACTOR * x
        >>> scale.run(x=2)  # in a fresh process, which gets FACTOR too
        6
    """

    definition = _Definition(
        name,
        description,
        base_image,
        packages_to_install,
        extra_code,
        use_code_pickling,
        modules_to_capture,
    )
    return definition.applied_to if func is None else definition.applied_to(func)


@dataclasses.dataclass(frozen=True)
class _Definition:
    """The arguments of `component`. With `function`, calling it builds the component."""

    name: str | None
    description: str | None
    image: str | None
    packages: Sequence[str] | None
    extra_code: str
    pickling: bool
    modules: Sequence[str] | None
    function: Any = None

    def applied_to(self, function: Any) -> Component:
        settled = {**vars(self), "function": function}
        if isinstance(function, Component):
            earlier = vars(function._build) if isinstance(function._build, _Definition) else {}
            settled = {key: value or earlier.get(key, value) for key, value in vars(self).items()}
            settled["image"] = _one_image(self.image, earlier.get("image"))
            function = function.plain_function
        if not callable(function):
            raise BuildError(
                f"a component is made from a function, not a {type(function).__name__}"
            )
        _one_image(settled["image"], overrides_of(function)["base_image"])
        return Component(_Definition(**settled), function)

    def __call__(self) -> spec.Spec:
        function, overrides = self.function, overrides_of(self.function)
        interface = read_interface(
            function,
            self.name or overrides.get("name"),
            self.description or overrides.get("description"),
        )
        modules = (self.modules or [function.__module__]) if self.pickling else None
        program = build_program(function, interface, self.extra_code, self.packages or (), modules)
        image = _one_image(self.image, overrides.get("base_image"))
        return spec.Spec(interface, image or f"python:{PYTHON}", program)


def _one_image(first: str | None, second: str | None) -> str | None:
    if first and second and first != second:
        raise BuildError(f"the base images {first} and {second} conflict; give one of them")
    return first or second


def load_component(path: str | os.PathLike[str]) -> Component:
    """Read a Kubeflow component.yaml as a `Component`. Reading runs nothing.

    Args:
        path: The YAML file. It may be samerun's, another tool's container, or a graph of these.

    Example:
        >>> @samerun.component
        ... def double(x: int) -> int:
        ...     return 2 * x
        >>> double.save("component.yaml")
        >>> samerun.load_component("component.yaml").run(x=4)
        8
    """
    loaded = loading.from_yaml(Path(path))
    return Component(lambda: loaded)
