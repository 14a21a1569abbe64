"""A component as one of kfp 2's own Python components, which `kfp.local` can also run."""

import keyword
import linecache
import re
from typing import Any

import xxhash

from samerun.components.interface import Port
from samerun.components.program import check_size
from samerun.components.spec import Spec, portable_default, to_yaml
from samerun.core.errors import require
from samerun.source.literals import literal

_ANNOTATIONS = {"any": "str", "path": "str", "tuple": "list", "set": "list"}


def to_kfp(spec: Spec, options: dict[str, Any]) -> Any:
    """Return a kfp component. kfp reads a function's source, so one is written for it."""
    kfp = require("kfp", "kfp")
    if spec.program is None or spec.text is not None or kfp.__version__.startswith("1."):
        return require("kfp.components", "kfp").load_component_from_text(to_yaml(spec))
    name = re.sub(r"[^a-z0-9]+", "_", spec.interface.name.lower()).strip("_")
    name = name if name[:1].isalpha() and not keyword.iskeyword(name) else f"component_{name}"
    source = _wrapper(spec, name)
    check_size(spec.interface.name, source + " " * 200)  # kfp adds a few imports
    file = f"<samerun {xxhash.xxh3_64_hexdigest(source.encode())}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace: dict[str, Any] = {"__name__": __name__}
    exec("from typing import *\nfrom kfp.dsl import *", namespace)
    exec(compile(source, file, "exec", dont_inherit=True), namespace)
    namespace[name].__doc__ = spec.interface.description
    defaults = {"base_image": spec.image, "packages_to_install": list(spec.program.requirements)}
    return kfp.dsl.component(namespace[name], **{**defaults, **options})


def _wrapper(spec: Spec, name: str) -> str:
    assert spec.program is not None
    interface = spec.interface
    # kfp reserves the name Output for a returned value.
    files = {
        p.name: p.name if interface.tuple_name else "Output_file"
        for p in interface.results
        if p.is_file
    }
    values = [port for port in interface.results if not port.is_file]
    parameters = [f"{file}: OutputPath()" for file in files.values()]
    parameters += [
        _parameter(port) for port in sorted(interface.parameters, key=lambda p: p.optional)
    ]
    returns, result = "", "None"
    if values and interface.tuple_name:
        fields = ", ".join(f"({port.name!r}, {_annotation(port)})" for port in values)
        returns, result = f" -> NamedTuple('Outputs', [{fields}])", "tuple(_results)"
    elif values:
        returns, result = f" -> {_annotation(values[0])}", "_results[0]"
    given = ", ".join(f"{port.name!r}: {port.name}" for port in interface.parameters)
    paths = ", ".join(f"{port!r}: {file}" for port, file in files.items())
    # A literal for each line, because kfp would re-indent one literal of many lines.
    program = "".join(
        f"        {literal(line + chr(10))}\n" for line in spec.program.text.split("\n")
    )
    return (
        f"def {name}({', '.join(parameters)}){returns}:\n"
        "    _program = {'__name__': 'samerun_component'}\n"
        f"    exec(\n{program}    , _program)\n"
        "    _results = _program['run_step'](_program['build'], "
        f"_program['PORTS'], {{{given}}}, {{{paths}}})\n"
        f"    return {result}\n"
    )


def _annotation(port: Port) -> str:
    if port.is_file:
        return "OutputPath()" if port.kind == "output" else "InputPath()"
    return _ANNOTATIONS.get(port.kind, port.kind)


def _parameter(port: Port) -> str:
    default = portable_default(port)
    if not port.optional:
        return f"{port.name}: {_annotation(port)}"
    if port.is_file:
        return f"{port.name}: {_annotation(port)} = None"
    if default is None:
        return f"{port.name}: Optional[{_annotation(port)}] = None"
    return (
        f"{port.name}: {_annotation(port)} = "
        f"{float(default) if port.kind == 'float' else default!r}"
    )
