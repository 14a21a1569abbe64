import inspect
import json
import subprocess
import sys

import pytest
import yaml

import samerun
from samerun import InputFile, OutputPath, component, load_component


def add_two(
    x: int, y, data: InputFile, out: OutputPath("CSV"), b: bool = False, a: int | None = None
) -> list:
    """Add things.

    Args:
        x: The first.
    """
    return [x, y, b, a]


def test_the_interface():
    text = samerun.func_to_component_text(add_two)
    document = yaml.safe_load(text)

    assert (document["name"], document["description"]) == ("Add two", "Add things.")
    assert document["inputs"] == [
        {"name": "x", "type": "Integer", "description": "The first."},
        {"name": "y", "type": "String"},
        {"name": "data"},
        {"name": "b", "type": "Boolean", "default": "False", "optional": True},
        {"name": "a", "type": "Integer", "optional": True},
    ]
    assert document["outputs"] == [
        {"name": "out", "type": "CSV"},
        {"name": "Output", "type": "JsonArray"},
    ]
    assert document["implementation"]["container"]["image"] == "python:{}.{}".format(
        *sys.version_info
    )
    assert "name: 'y'" in text
    assert "def add_two(" in text


@pytest.mark.parametrize("false", ["False", "false"])
def test_the_program_takes_flags(tmp_path, false):
    command = yaml.safe_load(component(add_two).to_yaml())["implementation"]["container"]["command"]
    flags = [
        "--x",
        "3.0",
        "--y",
        "--b",
        "--data",
        "d",
        "--out",
        "p/q",
        "--b",
        false,
        "----output-paths",
        "r/s",
    ]

    subprocess.run([sys.executable, *command[1:], *flags], check=True, cwd=tmp_path)

    assert (tmp_path / "r" / "s").read_text() == '[3, "--b", false, null]'
    assert (tmp_path / "p").is_dir()


def test_kubeflows_own_names(tmp_path):
    @samerun.python_component("Mine", "Does it.", "img:1", tmp_path / "target.yaml")
    def f(x: int = 1):
        pass

    samerun.func_to_component_file(f, tmp_path / "f.yaml")
    factory = samerun.func_to_container_op(f)

    assert (tmp_path / "f.yaml").read_text() == (tmp_path / "target.yaml").read_text()
    assert (tmp_path / "f.yaml").read_text().startswith("name: Mine\ndescription: Does it.\n")
    assert inspect.signature(factory) == inspect.signature(f)
    with pytest.raises(ValueError, match="conflict"):
        samerun.func_to_component_text(f, base_image="img:2")


STEPS = """
    from typing import NamedTuple
    import numpy as np, samerun
    from samerun import InputFile, OutputFile

    def shout(text): return f"{{{text.upper()}}} $$"

    @samerun.component
    def write(text: str, out: OutputFile, times: int = 2, rate: float | None = None) -> NamedTuple("Out", [("n", int), ("ok", bool)]):
        with open(out, "w") as file:
            file.write(shout(text) * times)
        return times, rate is None

    @samerun.component
    def read(data: InputFile, n: int, ok: bool, tags: list = ["a"]) -> str:
        with open(data) as file:
            return file.read() + str([n, ok, tags])

    @samerun.component
    def ones(n: int) -> np.ndarray:
        return np.ones(n)

    @samerun.component
    def total(values: np.ndarray) -> float:
        return values.sum()
"""
PIPELINE = """
    import kfp
    write, read, ones, total = (kfp.components.load_component_from_file(f"{n}.yaml") for n in ("write", "read", "ones", "total"))

    @kfp.dsl.pipeline(name="p")
    def pipeline(text: str):
        first = write(text=text)
        read(data=first.outputs["out"], n=first.outputs["n"], ok=first.outputs["ok"])
        total(values=ones(n=first.outputs["n"]).output)

    kfp.compiler.Compiler().compile(pipeline, "pipeline.yaml")
"""


@pytest.mark.parametrize("version", ["2.18", "1.8.22"])
@pytest.mark.framework
def test_the_yaml_compiles_in_a_pipeline(modules, script, tmp_path, version):
    user, python = modules(STEPS), sys.executable
    for name in ("write", "read", "ones", "total"):
        getattr(user, name).save(tmp_path / f"{name}.yaml")
    if version == "1.8.22":
        python = tmp_path / "old" / "bin" / "python"
        subprocess.run([sys.executable, "-m", "venv", tmp_path / "old"], check=True)
        # Its own pin of PyYAML no longer builds, and a newer one serves.
        needs = (
            "absl-py click cloudpickle Deprecated docstring-parser fire google-api-core "
            "google-auth google-cloud-storage jsonschema kfp-pipeline-spec==0.1.16 "
            "kfp-server-api==1.8.5 kubernetes<26 protobuf<4 pydantic<2 PyYAML "
            "requests-toolbelt<1 strip-hints tabulate typer uritemplate urllib3<2"
        )
        for words in (["--no-deps", "kfp==1.8.22"], needs.split()):
            subprocess.run(
                [python, "-m", "pip", "install", "-q", "--no-compile", *words],
                check=True,
                capture_output=True,
            )

    done = subprocess.run(
        [python, script(PIPELINE + "    print(kfp.__version__)")],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )

    assert done.stdout.startswith(version), done.stderr
    assert "def shout" in (tmp_path / "pipeline.yaml").read_text()


@pytest.mark.framework
def test_a_pipeline_runs_under_kfp_local(script, python):
    script(STEPS, "steps.py")
    source = """
        from typing import NamedTuple
        from kfp import dsl, local
        import samerun, steps
        local.init(local.SubprocessRunner(use_venv=False))
        write, read, ones = (c.to_kfp(install_kfp_package=False) for c in (steps.write, steps.read, steps.ones))
        total = samerun.func_to_container_op(steps.total)

        Out = NamedTuple("Out", [("text", str), ("total", float)])

        @dsl.pipeline
        def pipeline() -> Out:
            first = write(text="hi")
            text = read(data=first.outputs["out"], n=first.outputs["n"], ok=first.outputs["ok"])
            return Out(text.output, total(ones(n=first.outputs["n"]).output).output)

        print("RESULT", sorted(pipeline().outputs.items()))
    """

    done = python(script(source))

    assert (
        """RESULT [('text', "{HI} $${HI} $$[2, True, ['a']]"), ('total', 2.0)]""" in done.stdout
    ), done.stdout[-2000:] + done.stderr[-2000:]


FOREIGN = """\
name: Répéter
inputs:
- {name: Some text, type: String}
- {name: Times, type: Integer, default: '2'}
- {name: Suffix, type: String, optional: true}
outputs:
- {name: Result, type: String}
implementation:
  container:
    image: alpine
    command: [sh, -c, 'printf "%s|" "$(cat "$1")" "$2" "$3" > "$0"', {outputPath: Result}]
    args:
    - {inputPath: Some text}
    - concat: [x, {inputValue: Times}]
    - if: {cond: {isPresent: Suffix}, then: [{inputValue: Suffix}], else: [none]}
"""


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_another_tools_component_runs_only_when_asked(tmp_path, cli, encoding, newline):
    (tmp_path / "c.yaml").write_text(FOREIGN, encoding, newline=newline)
    made = load_component(tmp_path / "c.yaml")
    with pytest.raises(ValueError, match="--without-image"):
        made.run("a")

    with pytest.warns(samerun.SamerunWarning, match="without its image alpine"):
        assert made.using(without_image=True).run(some_text="a", suffix="$(id);") == "a|x2|$(id);|"
    done = cli("component", "run", "c.yaml", "--without-image", "some_text=b", "Times=3")
    assert json.loads(done.stdout) == {"Result": "b|x3|none|"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not a container component"),
        ("name: [", "line 1"),
        ("a: !!python/object/apply:os.getpid []", "line 1"),
        ("name: a\nname: b", "twice"),
        ("[" * 999, "nested"),
        ("a: &a [1]\nb: &b [*a, *a]\nc: [*b, *b]", "aliases"),
        (FOREIGN.replace("inputValue: Times", "inputValue: Other"), "'Other', which is not a port"),
        (FOREIGN.replace("inputPath", "inputFile"), "inputFile.* is not a placeholder"),
        (FOREIGN.replace("name: Suffix", "name: Times"), "have one name"),
    ],
    ids=range(9),
)
def test_malformed_yaml_is_refused(tmp_path, text, words):
    (tmp_path / "c.yaml").write_text(text)

    with pytest.raises(samerun.SamerunError, match=rf"c\.yaml.*{words}"):
        load_component(tmp_path / "c.yaml")


def test_building_needs_neither_kfp_nor_ray(python, script):
    source = """
        import sys, samerun
        sys.modules["kfp"] = sys.modules["ray"] = None
        made = samerun.component(lambda: None)
        made.to_yaml()
        for action in (made.to_kfp, made.using(runner="ray").run):
            try:
                action()
            except ImportError as error:
                print(str(error).split(": ")[-1])
    """

    assert (
        python(script(source)).stdout == 'pip install "samerun[kfp]"\npip install "samerun[ray]"\n'
    )
