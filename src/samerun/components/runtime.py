"""The start of every generated program: it rebuilds the user's code and calls it.

It runs on Python 3.9 and later with only the standard library, and imports late to start fast.
Kubernetes and Kubeflow rewrite doubled dollars and braces in commands, so it holds none.
"""

from __future__ import annotations

import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_POSTPONED_ANNOTATIONS = 0x1000000
_SOURCES: dict[str, dict[int, str]] = {}
_Module = type(sys)
_Function: Any = type(lambda: None)


def module(name: str, package: str = "") -> Any:
    """Return the stand-in for one of the user's modules."""
    parent, _, child = name.rpartition(".")
    if not hasattr(sys.modules.get(name), "__samerun__"):
        made = sys.modules[name] = _Module(name)
        vars(made).update(__samerun__=True, __path__=[], __builtins__=__builtins__)
        if parent:
            setattr(module(parent), child, made)
    sys.modules[name].__package__ = package or sys.modules[name].__package__
    return sys.modules[name]


def imported(name: str, attributes: str = "") -> Any:
    """Return an installed module, or something in it."""
    if name == "samerun" and name not in sys.modules:  # there is no recording, so nothing to do
        vars(module(name)).update(log=lambda name, value: None, step=lambda: None)
        module(name).traceable = lambda cls=None, **lists: cls or (lambda cls: cls)
    __import__(name)
    found = sys.modules[name]
    for attribute in filter(None, attributes.split(".")):
        found = getattr(found, attribute)
    return found


def _compiled(file: str, line: int, text: str, scope: str, evaluate: bool) -> Any:
    """Compile text at its own line numbers, inside a function with these variables."""
    flags = 0 if evaluate else _POSTPONED_ANNOTATIONS
    _SOURCES.setdefault(file, {}).update(enumerate(text.split("\n"), line))
    if not (scope or text[0] in " \t"):
        return compile("\n" * (line - 1) + text, file, "exec", flags, True)
    source = "\n" * (line - 2) + f"def scope({scope}):\n" + text
    outer = compile(source, file, "exec", flags, True)
    return next(code for code in outer.co_consts if hasattr(code, "co_code"))


def function(
    home: Any, name: str, file: str, line: int, text: str, evaluate: bool = False, /, **cells: Any
) -> Any:
    """Make the function that `text` defines, without running its decorators or defaults."""
    outer = _compiled(file, line, text, ", ".join(cells), evaluate)
    code = [c for c in outer.co_consts if getattr(c, "co_name", None) == name][-1]
    return _Function(code, vars(home), name, None, tuple(cells[free] for free in code.co_freevars))


def cell() -> Any:
    """Return an empty closure variable."""
    empty = None
    return type((lambda: empty).__closure__[0])()  # type: ignore[index]


def define(home: Any, name: str, file: str, line: int, text: str, /, **outer: Any) -> Any:
    """Run a class statement, and return the class. `name` is its qualified name."""
    # Captured values already show what the statement did to them, as in joining a registry.
    homes = [vars(m) for m in list(sys.modules.values()) if type(m) is _Module]
    homes = [scope for scope in homes if "__samerun__" in scope]
    names = [(scope, scope.copy()) for scope in homes]
    values = [v for scope in homes for k, v in scope.items() if k[:2] != "__"]
    contents = [(v, v.copy()) for v in values if type(v) in (list, dict, set)]
    short = name.rpartition(".")[2]
    if text[0] not in " \t":
        exec(_compiled(file, line, text, "", False), vars(home))
        made = getattr(home, short)
    else:
        indent = text[: len(text) - len(text.lstrip())]
        code = _compiled(file, line, f"{text}\n{indent}return {short}", ", ".join(outer), False)
        made = _Function(code, vars(home))(*outer.values())
        made.__qualname__ = name
    for scope, before in names:
        scope.update(before)
    for value, before in contents:
        value.clear()
        (value.extend if type(value) is list else value.update)(before)
    return made


def restored(value: Any, state: Any, items: Any, pairs: Any) -> Any:
    """Give an object the contents that its `__reduce__` named."""
    for item in items:
        value.append(item)
    for key, item in pairs:
        value[key] = item
    if state is not None and hasattr(value, "__setstate__"):
        value.__setstate__(state)
    elif state is not None:
        for part in state if isinstance(state, tuple) else (state,):
            for key, item in (part or {}).items():
                object.__setattr__(value, key, item)
    return value


def unpickled(version: str, text: str) -> Any:
    """Load a pickled function. Bytecode from another Python would crash this one."""
    here = ".".join(map(str, sys.version_info[:2]))
    if here != version:
        raise SystemExit(
            f"This component was pickled on Python {version} and cannot run on {here}."
        )
    return imported("pickle").loads(imported("base64").b64decode(text))


def pack(value: Any) -> Any:
    """Return a value as types that marshal carries exactly. Tuples serve as tags."""
    kind, package = type(value), type(value).__module__.partition(".")[0]
    if value is None or kind in (bool, int, float, complex, str, bytes):
        return value
    if hasattr(value, "__fspath__"):
        return ("path", os.fspath(value))
    if isinstance(value, str) and package != "numpy":  # a custom type, such as `class Url(str)`
        return "".join(value)
    if isinstance(value, list):
        return [pack(item) for item in value]
    if isinstance(value, dict):
        return ("dict", [(pack(key), pack(item)) for key, item in value.items()])
    for container in (tuple, set, frozenset):
        if isinstance(value, container):
            return (container.__name__, [pack(item) for item in value])
    if (
        package == "numpy"
        and kind.__name__ not in ("MaskedArray", "matrix")  # their bytes alone mean something else
        and hasattr(value, "dtype")
        and not (value.dtype.hasobject or value.dtype.names)
    ):
        dtype = (
            value.dtype.name
            if type(value.dtype).__name__ == "dtype" or value.dtype.isbuiltin == 2
            else value.dtype.str
        )
        return (
            "array" if kind.__name__ == "ndarray" or value.ndim else "scalar",
            dtype,
            value.shape,
            value.tobytes(),
        )
    if any(base.__module__ == "torch" and base.__name__ == "Tensor" for base in kind.__mro__):
        flat = (
            value.detach()
            .cpu()
            .resolve_conj()
            .reshape(-1)
            .clone(memory_format=imported("torch").contiguous_format)
        )
        return ("tensor", str(value.dtype)[6:], tuple(value.shape), _tensor_bytes(flat))
    raise TypeError(f"a {kind.__name__} cannot be passed; use plain values, arrays or files")


def _tensor_bytes(flat: Any) -> bytes:
    content: bytes = imported("ctypes").string_at(
        flat.data_ptr(), flat.numel() * flat.element_size()
    )
    return content


def unpack(value: Any) -> Any:
    """Undo `pack`."""
    if isinstance(value, list):
        return [unpack(item) for item in value]
    if not isinstance(value, tuple):
        return value
    if value[0] == "path":
        return imported("pathlib").Path(value[1])
    if value[0] == "dict":
        return {unpack(key): unpack(item) for key, item in value[1]}
    if value[0] in ("tuple", "set", "frozenset"):
        return imported("builtins", value[0])(unpack(value[1]))
    kind, dtype, shape, content = value
    if kind == "tensor":
        torch = imported("torch")
        flat = (
            torch.frombuffer(bytearray(content), dtype=torch.uint8)
            if content
            else torch.empty(0, dtype=torch.uint8)
        )
        return flat.view(getattr(torch, dtype)).reshape(shape)
    dtype = imported("ml_dtypes", dtype) if dtype[0].isalpha() else dtype
    array = imported("numpy").frombuffer(content, dtype).reshape(shape).copy()
    return array[()] if kind == "scalar" else array


def parse(kind: str, text: str, nullable: bool = False) -> Any:
    """Read a value from a command line or a file, as Kubeflow writes it."""
    if kind in ("str", "any", "file", "output"):
        return text
    if nullable and text.strip() in ("null", "None"):
        return None
    if kind == "path":
        return imported("pathlib").Path(text)
    if kind == "bool":
        return bool(["false", "true"].index(text.strip().lower()))
    if kind == "int":
        if text.strip().lstrip("+-").isdecimal() or not float(text).is_integer():
            return int(text)
        return int(float(text))
    if kind == "float":
        return float(text)
    if kind in ("array", "tensor"):
        array = imported("numpy").load(text, allow_pickle=False)
        return array if kind == "array" else imported("torch").from_numpy(array)
    value = imported("json").loads(text)
    if not isinstance(value, dict if kind == "dict" else list):
        raise ValueError(f"{text[:40]!r} is not a {kind}")
    return imported("builtins", kind)(value)


def plain(value: Any) -> Any:
    """Give JSON the list or number that stands for a set, an array or a NumPy scalar."""
    if hasattr(value, "__fspath__"):
        return os.fspath(value)
    return sorted(value) if isinstance(value, (set, frozenset)) else value.tolist()


def write(kind: str, value: Any, path: str) -> None:
    """Write an output where Kubeflow looks for it."""
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "wb") as file:
        if kind in ("array", "tensor"):
            array = value.detach().cpu().numpy() if kind == "tensor" else value
            imported("numpy").save(file, array, allow_pickle=False)
        else:
            value = os.fspath(value) if hasattr(value, "__fspath__") else value
            text = value if isinstance(value, str) else imported("json").dumps(value, default=plain)
            file.write(text.encode(errors="surrogateescape"))


def call(target: Any, ports: dict[str, Any], arguments: dict[str, Any]) -> Any:
    """Call the function with arguments by name."""
    for name, (kind, _) in ports["inputs"].items():
        if kind == "output":
            os.makedirs(os.path.dirname(arguments[name]) or ".", exist_ok=True)
    positional = [
        arguments.pop(name)
        if name in arguments
        else imported("inspect").signature(target).parameters[name].default
        for name in ports["positional"]
    ]
    result = target(*positional, **arguments)
    return imported("asyncio").run(result) if type(result).__name__ == "coroutine" else result


def outputs(ports: dict[str, Any], result: Any) -> list[Any]:
    """Return one value for each output port."""
    if ports["tuple"] is None:
        return [result][: len(ports["outputs"])]
    if not isinstance(result, (tuple, list)) or len(result) != len(ports["outputs"]):
        raise TypeError(f"the function must return a tuple of {', '.join(ports['outputs'])}")
    return list(result)


def run_command(build: Callable[[], Any], ports: dict[str, Any], words: list[str]) -> None:
    """Take `--name value` pairs, and `----output-paths` with a path for each output."""
    flags = {"--" + name.replace("_", "-"): name for name in ports["inputs"]}
    arguments, paths = {}, []
    while words:
        flag, *words = words
        if flag == "----output-paths":
            paths, words = words[: len(ports["outputs"])], words[len(ports["outputs"]) :]
            continue
        if flag not in flags and flag.partition("=")[0] in flags:
            flag, _, value = flag.partition("=")
            words.insert(0, value)
        if flag not in flags or not words:
            raise SystemExit(
                f"{flag} is unknown or lacks its value; the flags are {' '.join(flags)}"
            )
        kind, nullable = ports["inputs"][flags[flag]]
        try:
            arguments[flags[flag]] = parse(kind, words.pop(0), nullable)
        except ValueError as error:
            raise SystemExit(f"{flag} must be of type {kind}: {error}") from None
    if len(paths) != len(ports["outputs"]):
        raise SystemExit(f"----output-paths needs a path for each of {', '.join(ports['outputs'])}")
    values = outputs(ports, call(build(), ports, arguments))
    for number, kind in enumerate(ports["outputs"].values()):
        write(kind, values[number], paths[number])


def run_step(
    build: Callable[[], Any], ports: dict[str, Any], given: dict[str, Any], paths: dict[str, str]
) -> list[Any]:
    """Run inside kfp 2's executor, which has parsed the values and carries numbers as doubles."""
    arguments = {}
    for name, value in given.items():
        kind = ports["inputs"][name][0]
        if value is not None and kind in ("int", "float", "array", "tensor", "path"):
            arguments[name] = parse(kind, str(value))
        elif value is not None or name in ports["required"]:
            arguments[name] = (
                imported("builtins", kind)(value)
                if kind in ("tuple", "set") and value is not None
                else value
            )
    values, results = outputs(ports, call(build(), ports, arguments)), []
    for number, (name, kind) in enumerate(ports["outputs"].items()):
        if name in paths:
            write(kind, values[number], paths[name])
        else:
            text = imported("json").dumps(values[number], default=plain)
            results.append(
                text
                if kind == "any" and not isinstance(values[number], str)
                else imported("json").loads(text)
            )
    return results


def run_task(build: Callable[[], Any], ports: dict[str, Any], folder: str, lifeline: int) -> None:
    """Run for samerun's own runners, which pass values exactly, through files in `folder`."""

    def follow_parent() -> None:
        os.read(lifeline, 1)
        os.killpg(0, 9)

    os.set_inheritable(lifeline, False)
    imported("_thread").start_new_thread(follow_parent, ())
    with open(os.path.join(folder, "task"), "rb") as file:
        task = unpack(marshal.load(file))
    arguments = {**task["values"], **{n: os.path.join(folder, p) for n, p in task["files"].items()}}

    def work() -> Any:
        return call(build(), ports, arguments)

    if task["package"]:
        util = imported("importlib.util")
        spec = util.spec_from_file_location(
            "samerun", os.path.join(folder, task["package"], "__init__.py")
        )
        sys.modules["samerun"] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["samerun"])
        result = imported("samerun.recording.launcher").record_call(
            work, os.path.join(folder, "out", "run")
        )
    else:
        result = work()
    content = marshal.dumps(pack(outputs(ports, result)), 2)
    with open(os.path.join(folder, "out", "result"), "wb") as output:
        output.write(content)


def main(build: Callable[[], Any], ports: dict[str, Any]) -> None:
    """Run, and report a failure with the user's own files, line numbers and lines."""
    words = sys.argv[1:]
    try:
        if words[:1] == ["----task"]:
            run_task(build, ports, words[1], int(words[2]))
        else:
            run_command(build, ports, words)
    except BaseException as error:
        if isinstance(error, SystemExit) and words[:1] != ["----task"]:
            raise
        for file, lines in _SOURCES.items():
            listed = [lines.get(number, "") + "\n" for number in range(1, max(lines) + 1)]
            imported("linecache").cache[file] = (0, None, listed, file)
        first = error.__traceback__
        while first is not None and first.tb_frame.f_code.co_filename not in _SOURCES:
            first = first.tb_next
        report = "".join(imported("traceback").format_exception(type(error), error, first))
        if words[:1] == ["----task"]:
            with open(os.path.join(words[1], "out", "error"), "wb") as output:
                output.write(report.encode(errors="backslashreplace"))
        raise SystemExit(1 if words[:1] == ["----task"] else report) from None
