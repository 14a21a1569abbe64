import hashlib
import json
import shutil
from pathlib import Path

import pytest
import yaml
from fuzzing import fuzz

import samerun

pytestmark = pytest.mark.filterwarnings("ignore:running .* without its image")


def shell(script, inputs, outputs, *words, **more):
    ports = {
        key: [port if isinstance(port, dict) else {"name": port} for port in listed]
        for key, listed in (("inputs", inputs), ("outputs", outputs))
    }
    container = {"image": "alpine", "command": ["sh", "-c", script, *words], **more}
    return {**ports, "implementation": {"container": container}}


def echo(port, output="String"):
    words = {"inputValue": "a"}, {"outputPath": "o"}
    return shell(
        'printf %s "$0" > "$1"', [{"name": "a", **port}], [{"name": "o", "type": output}], *words
    )


APPEND = shell(
    '(cat "$0"; printf %s "$1") > "$2"',
    ["text", {"name": "end", "type": "String", "default": "!"}],
    ["text"],
    *({"inputPath": "text"}, {"inputValue": "end"}, {"outputUri": "text"}),
)


def graph(tasks, outputs, inputs=()):
    ports = [{"name": name, "type": "String"} for name in outputs]
    implementation = {"graph": {"tasks": tasks, "outputValues": outputs}}
    return {"inputs": list(inputs), "outputs": ports, "implementation": implementation}


def task(component, enabled=None, **arguments):
    reference = {"spec": component} if "implementation" in component else component
    return {"componentRef": reference, "arguments": arguments, "isEnabled": enabled}


def given(name):
    return {"graphInput": {"inputName": name}}


def output(task, name="text"):
    return {"taskOutput": {"taskId": task, "outputName": name}}


@pytest.fixture
def load(tmp_path):
    def write(document, name="c.yaml"):
        (tmp_path / name).write_text(
            yaml.safe_dump(json.loads(json.dumps(document)), sort_keys=False)
        )
        return samerun.load_component(tmp_path / name).using(without_image=True)

    return write


@pytest.mark.parametrize(
    ("kind", "default"),
    [("List", ""), ("JsonArray", "{}"), ("Boolean", "true"), ("Float", "1"), ("Integer", "None")],
)
def test_a_default_is_passed_as_it_is_written(load, kind, default):
    assert load(echo({"type": kind, "default": default})).run() == default


def test_json_may_be_of_another_kind_than_declared(load):
    assert load(echo({"type": "JsonObject"}, "JsonObject")).run([1]) == [1]


def test_an_input_and_an_output_may_share_a_name(load, tmp_path):
    (tmp_path / "in").write_text("hi")

    load(APPEND).run(text=tmp_path / "in", text_output=tmp_path / "out")

    assert (tmp_path / "out").read_text() == "hi!"


def test_file_outputs_are_collected_and_a_stale_one_is_not(load, tmp_path):
    fixed, ports = (
        str(tmp_path / "fixed"),
        ([{"name": "n", "type": "Integer"}], [{"name": "o", "type": "Integer"}]),
    )
    script = 'test "$0" = 0 || echo "$0" > "$1"'
    made = load(shell(script, *ports, {"inputValue": "n"}, fixed, fileOutputs={"o": fixed}))

    assert made.map(n=[1, 2, 3]) == [1, 2, 3]
    with pytest.raises(samerun.ComponentError, match="did not write o"):
        made.run(0)


def test_a_placeholder_of_kubeflow_s_own_loads_and_says_why_it_cannot_run(load):
    made = load(shell("true", [], [], {"executorInput": None}))

    with pytest.raises(samerun.SamerunError, match="executorInput, which only Kubeflow"):
        made.run()


def length(text: str) -> int:
    return len(text)


@pytest.fixture
def pipeline(load, tmp_path):
    load(APPEND, "append.yaml")
    samerun.component(length).save(tmp_path / "length.yaml")
    digest = hashlib.sha256((tmp_path / "append.yaml").read_bytes()).hexdigest()
    remote = {"url": "https://example.invalid/append.yaml", "digest": digest}
    inner = graph({"t": task(remote, text=given("x"))}, {"text": output("t")}, [{"name": "x"}])
    is_long = {">": {"op1": output("count", "Output"), "op2": 10}}
    tasks = {  # listed against their order
        "after": task(APPEND, text=output("long")),
        "long": task(APPEND, is_long, text="long"),
        "count": task({"url": "length.yaml"}, text=output("second")),
        "second": task(inner, x=output("first")),
        "first": task(APPEND, text=given("start"), end=given("end")),
    }
    outputs = {"text": output("second"), "size": output("count", "Output"), "note": output("after")}
    inputs = [{"name": "start", "type": "String"}, {"name": "end", "default": "?"}]
    return graph(tasks, outputs, inputs)


def test_a_graph_runs_its_tasks_in_order(load, pipeline):
    made = load(pipeline)

    assert made.run("a") == ("a?!", "3", None)
    assert made.run(start="a", end="0123456789") == ("a0123456789!", "12", "long!!")
    with pytest.raises(samerun.SamerunError, match="needs the image alpine"):
        made.using(without_image=False).run("a")


def test_a_graph_passes_files_and_names_the_task_that_failed(load, tmp_path):
    (tmp_path / "in").write_bytes(b"\xff\r\n")
    document = graph({"t": task(APPEND, text=given("x"))}, {"x": output("t")}, [{"name": "x"}])
    document["outputs"] = [{"name": "x"}]

    load(document).run(tmp_path / "in", tmp_path / "out")

    assert (tmp_path / "out").read_bytes() == b"\xff\r\n!"
    with pytest.raises(samerun.ComponentError, match=r"task 'bad'.*status 3"):
        load(graph({"bad": task(shell("exit 3", [], []))}, {})).run()


@pytest.mark.parametrize(
    ("tasks", "words"),
    [
        (
            {"a": task(APPEND, text=output("b")), "b": task(APPEND, text=output("a"))},
            "cycle: a -> b -> a",
        ),
        ({"a": task({"url": "c.yaml"})}, r"cycle: .*c\.yaml -> .*c\.yaml"),
        ({"a": task(APPEND, text=output("b"))}, "'b', which is not in the graph"),
        ({"a": task(APPEND, text=given("x"))}, "'x', which is not an input"),
        ({"a": task(APPEND)}, "'a' needs 'text'"),
        ({"a": task(APPEND, text="x", other=1)}, "no input 'other'"),
        ({"a": task({"url": "https://example.invalid/a.yaml"})}, "downloads nothing"),
        ({"a": task({"url": "a\0" * 999})}, "does not exist"),
    ],
    ids=range(8),
)
def test_a_bad_graph_is_refused_before_any_task_runs(load, tmp_path, tasks, words):
    first = task(shell('touch "$0"', [], [], str(tmp_path / "ran")))

    with pytest.raises(samerun.SamerunError, match=words):
        load(graph({"first": first, **tasks}, {})).run()
    assert not (tmp_path / "ran").exists()


def test_damage_gives_a_result_or_a_clear_error(load, pipeline, tmp_path):
    (tmp_path / "samples").mkdir()
    condition = {
        "if": {"cond": {"isPresent": "a"}, "then": [{"concat": ["x", {"inputPath": "a"}]}]}
    }
    own = yaml.safe_load((tmp_path / "length.yaml").read_text())
    own["implementation"]["container"]["command"][-1] = "pass"
    load(own, "length.yaml")
    load(pipeline, "samples/graph.yaml")
    for name in ("append.yaml", "length.yaml"):
        shutil.copy(tmp_path / name, tmp_path / "samples")
    load(
        shell("true", ["a"], ["o"], condition, env={"A": 1}, fileOutputs={"o": "o"}),
        "samples/c.yaml",
    )

    fuzz("component", tmp_path / "samples")


CUSTOM = """
    from __future__ import annotations
    import pathlib, typing, samerun
    class Url(str): pass
    def step(
        a: "CSV", b: Url, c: pathlib.Path, d: {"GCSPath": {"data_type": "CSV"}}, e: "Integer",
        f: typing.Optional["google.Model"], g: samerun.InputPath(int), h: "Container" = "x",
    ) -> typing.NamedTuple("Out", [("metrics", "Metrics"), ("where", Url)]):
        return a + c.suffix + str(e + 1), Url(b + h)
    step._component_human_name, step._component_base_image = "Named", "org/image"
    step._component_description, step._component_target_component_file = "Does it.", __file__ + ".yaml"
"""


def test_custom_types_and_kubeflow_s_attributes(modules):
    user = modules(CUSTOM)

    samerun.func_to_container_op(user.step)

    document = yaml.safe_load(Path(f"{user.__file__}.yaml").read_text())
    assert [port["type"] for port in document["inputs"] + document["outputs"]] == [
        *("CSV", "Url", "Path", {"GCSPath": {"data_type": "CSV"}}, "Integer", "google.Model"),
        *("Integer", "Container", "Metrics", "Url"),
    ]
    assert (document["name"], document["description"]) == ("Named", "Does it.")
    assert document["implementation"]["container"]["image"] == "org/image"
    arguments = "a", user.Url("b"), "c.txt", "d", 1, None, user.__file__
    assert samerun.load_component(f"{user.__file__}.yaml").run(*arguments) == ("a.txt2", "bx")
