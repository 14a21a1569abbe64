import json
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import samerun
from samerun import TensorDumper

Type = TensorDumper.Type


@pytest.fixture
def dumper(tmp_path):
    yield TensorDumper(tmp_path)
    TensorDumper().disable()


@pytest.fixture
def dumped(dumper, tmp_path):
    """Dump, go back, and return the JSON that was written."""

    def dump(name="tensors.json"):
        dumper.dump()
        dumper.reset_dump_count()
        return json.loads((tmp_path / "0" / name).read_text())

    return dump


def test_it_is_one_instance_and_idle_until_enabled(tmp_path):
    idle = TensorDumper()
    idle.add_tensor_data("x", pytest.fail, Type.JSON)
    idle.push_range(pytest.fail)
    idle.run_if_enabled(pytest.fail)
    idle.dump()

    assert not idle.is_enabled
    assert TensorDumper(tmp_path) is idle
    with pytest.raises(RuntimeError, match="already enabled"):
        TensorDumper(tmp_path)
    idle.disable()
    assert [(kind.value, Type.is_image(kind)) for kind in Type] == [(n, n > 1) for n in range(5)]
    with pytest.raises(ValueError, match="pickle"):
        _ = Type.PICKLE


def test_layout_on_disk(dumper, dumped, tmp_path):
    image = torch.arange(24.0).reshape(2, 3, 2, 2)
    data = {
        "x": torch.eye(2),
        "b": {"half": torch.ones(2).half(), "j": torch.ones(1)},
        "l": [{"no": 1}],
    }
    dumper.add_tensor_data("d", data, Type.JSON, {"b": Type.BINARY, "j": Type.JSON}, exclude=["no"])
    views = {"rgb": image, "bgr": image[0].permute(1, 2, 0), "gray": image[0, 0]}
    kinds = {"bgr": Type.IMAGE_BGR, "gray": Type.IMAGE_I}
    dumper.add_tensor_data(
        "v", views, Type.IMAGE_RGB, kinds, (0, 2, 3, 1), {"bgr": None, "gray": None}
    )

    assert dumped() == {
        "d": {"x": [[1, 0], [0, 1]], "b": {"half": "d.b.half.bin", "j": [1]}, "l": [{}]},
        "v": {"rgb": ["v.rgb.0.png", "v.rgb.1.png"], "bgr": "v.bgr.png", "gray": "v.gray.png"},
    }
    side = {path.name.removeprefix("[tensors.json]"): path for path in (tmp_path / "0").iterdir()}
    assert side["d.b.half.bin"].read_bytes() == b"\x00\x3c\x00\x3c"
    assert json.loads(side["d.b.half.bin.meta.json"].read_text()) == {
        "file_data_shape": [2],
        "file_data_dtype": "torch.float16",
    }
    assert json.loads(side["v.rgb.1.png.meta.json"].read_text()) == {
        "original_range": [12, 23],
        "image_format": "RGB",
    }
    pixels = {
        name: np.asarray(Image.open(side[f"v.{name}.png"])) for name in ("rgb.0", "bgr", "gray")
    }
    assert pixels["rgb.0"][0, 0].tolist() == pixels["bgr"][0, 0, ::-1].tolist() == [0, 92, 185]
    assert pixels["gray"].tolist() == [[0, 85], [170, 255]]


def test_paths_ranges_and_collisions(dumper, dumped):
    dumper.add_tensor_data("a", {"list": [{"x": 1}]}, Type.JSON)
    dumper.add_tensor_data("a.list.0", {"y": 2}, Type.JSON)
    dumper.push_range(lambda: "a")
    dumper.add_tensor_data("list.0.z", lambda: 3, Type.JSON)
    dumper.pop_range()
    for path, data in (("a", {"new": 0, "list": 1}), ("a.list.0.x", 1), ("a.list.7.x", 1)):
        with pytest.raises(AssertionError):
            dumper.add_tensor_data(path, data, Type.JSON)

    assert dumped() == {"a": {"list": [{"x": 1, "y": 2, "z": 3}]}}


def test_gradients_are_those_of_the_value_as_added(dumper, dumped):
    w = torch.tensor([-1.0, 2.0], requires_grad=True)
    hidden, view = w * 1, (w * 1).view(1, 2)
    hidden.retain_grad()
    unused = torch.ones(1, requires_grad=True)
    dumper.add_grad_data(
        "g", {"h": hidden, "v": view, "w": w, "u": unused, "f": torch.ones(1)}, Type.JSON
    )
    loss = hidden.relu_().sum() + 3 * view.relu_().sum()
    with pytest.raises(ValueError, match="set_gradients"):
        dumper.dump()

    dumper.set_gradients([loss, w.sum()])

    frozen = "`.requires_grad == False`"
    assert dumped("grads.json") == {
        "g": {"h": [0, 1], "v": [[0, 3]], "w": [1, 5], "u": None, "f": frozen}
    }
    assert (w.grad, hidden.grad) == (None, None)
    loss.backward()
    with pytest.raises(ValueError, match=r"gradient of g\.h: missing in the current run"):
        dumper.compare_to_dumped_data()


def awkward():
    return {
        "text": ["a.bin", "/data/b.png", "../c.png"],
        "numbers": [1, 2.5, True, None, 2**70, 1j, np.float32(0.1)],
        "tensors": [torch.ones(2), torch.ones(2)],
        "bf16": torch.tensor([0.1, float("nan"), float("inf")]).bfloat16(),
        "complex": torch.tensor([1 + 2j]),
        "flipped": np.arange(3)[::-1],
        "big": np.array([2**64 - 1], np.uint64),
        "empty": [torch.ones(0, 3), torch.ones(2, 0), [], {}],
        "strings": np.array(["a", "b"]),
        "a/b": np.ones(1, bool),
        "k" * 400: np.ones(1),
        "p.q": np.ones(2),
        "p": {"q": np.zeros(2)},
    }


@pytest.mark.parametrize("dump_type", [Type.JSON, Type.BINARY])
def test_awkward_data_survives(dumper, dumped, dump_type, capsys, tmp_path):
    dumper.add_tensor_data("d", awkward(), dump_type)
    dumped()

    dumper.add_tensor_data("d", awkward(), dump_type)
    dumper.compare_to_dumped_data(0)
    assert "no differences" in capsys.readouterr().out
    assert samerun.compare(tmp_path, tmp_path).verdict == "identical"

    dumper.reset_dump_count()
    dumper.add_tensor_data("d", {**awkward(), "p": {"q": np.ones(2)}}, dump_type)
    with pytest.raises(ValueError, match=r"d\.p\.q\[0\]: 0 -> 1"):
        dumper.compare_to_dumped_data()


@pytest.mark.parametrize("dump_type", [Type.JSON, Type.BINARY, Type.IMAGE_I])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x + 5e-7, None),
        (lambda x: x * 2, r"x"),
        (
            lambda x: x.index_put((torch.tensor(1), torch.tensor(0)), torch.tensor(0.1)),
            r"x\[1, 0\]",
        ),
        (lambda x: x.where(x > 0, torch.nan), r"x"),
        (lambda x: x.t(), r"shape \(2, 3\) in the dump, \(3, 2\) now"),
    ],
)
def test_every_type_is_compared(dumper, dumped, dump_type, change, words):
    x = torch.arange(6.0).reshape(2, 3) / 5
    original = x.clone()
    dumper.add_tensor_data("x", x, dump_type)
    x.zero_()
    dumped()
    dumper.add_tensor_data("x", change(original), dump_type)

    if words is None:
        dumper.compare_to_dumped_data()
    else:
        with pytest.raises(ValueError, match=words):
            dumper.compare_to_dumped_data()


def test_options_of_the_comparison(dumper, dumped):
    def compare(data, *arguments, **options):
        dumper.reset_dump_count()
        dumper.add_tensor_data("d", data, Type.JSON)
        dumper.compare_to_dumped_data(*arguments, **options)

    zeros = torch.zeros(3, dtype=torch.int64)
    dumper.add_tensor_data("d", {"a": zeros, "b": 1}, Type.JSON)
    dumped()

    compare({"a": zeros + 1, "b": 1}, 1)
    with pytest.warns(UserWarning, match=r"d\.a\[1\]: 0 -> 9\n +d\.a\[2\]: 0 -> 5$"):
        compare({"a": torch.tensor([1, 9, 5]), "b": 1}, 0, 2, as_warning=True)
    with pytest.warns(UserWarning, match=r"d\.b: missing in the current"):
        compare({"a": zeros}, allow_missing_data_in_current=True)
    with pytest.warns(UserWarning, match=r"d\.c: missing in the dump"):
        compare({"a": zeros, "b": 1, "c": 1}, allow_missing_data_in_previous=True)
    with pytest.raises(FileNotFoundError, match="no dump 1"):
        dumper.compare_to_dumped_data()
    with pytest.raises(ValueError, match=r"d\.c"):
        compare({"a": zeros, "b": 1, "c": 1}, allow_missing_data_in_current=True)


def test_counting_and_dumps_that_compare(dumper, tmp_path):
    done = []
    dumper.dump(dump_if_empty=False)
    for number in range(2):
        dumper.add_tensor_data("n", torch.tensor(number), Type.JSON)
        dumper.set_dump_type_for_all(Type.BINARY)
        dumper.dump()
    dumper.set_dump_count(1)
    dumper.set_dump_is_compare(eps_numerical_data=0.5)
    dumper.perform_after_dump_count(2, lambda: done.append(True))
    dumper.add_tensor_data("n", torch.tensor(1), Type.JSON)

    dumper.dump()

    assert (done, sorted(path.parent.name for path in tmp_path.rglob("*.bin"))) == (
        [True],
        ["0", "1"],
    )


def test_converters_and_ragged_batches(dumper, dumped):
    samples = [torch.ones(1), torch.ones(2)]
    fields = {"sample_sizes": torch.tensor([1, 2]), "non_uniform_dim": 1, "num_batch_dims": 1}
    batch = types.SimpleNamespace(
        tensor=torch.tensor([[1.0, 0], [1, 1]]), split=lambda: samples, **fields
    )
    both = [batch, torch.nested.nested_tensor(samples, layout=torch.jagged)]
    dumper.register_custom_converter(range, slice)
    dumper.register_custom_converter(slice, lambda s: np.array(s.stop))
    dumper.add_tensor_data("converted", range(2), Type.JSON)
    with pytest.raises(TypeError, match="enable_ragged_batch_dumping"):
        dumper.add_tensor_data("early", batch, Type.JSON)
    for per_sample in (False, True):
        dumper.enable_ragged_batch_dumping(per_sample)
        dumper.add_tensor_data(str(per_sample), both, Type.JSON)

    padded = {"data": [[1, 0], [1, 1]], **fields, "sample_sizes": [1, 2]}
    assert dumped() == {"converted": [0, 1], "False": [padded] * 2, "True": [[[1], [1, 1]]] * 2}


@pytest.mark.parametrize("renames", [0, 1])
def test_an_interrupted_dump_leaves_the_old_one(dumper, dumped, tmp_path, monkeypatch, renames):
    dumper.add_tensor_data("x", 1, Type.JSON)
    dumped()
    allowed = [Path.rename] * renames
    monkeypatch.setattr(Path, "rename", lambda *paths: allowed.pop()(*paths))
    dumper.add_tensor_data("x", 2, Type.JSON)

    with pytest.raises(IndexError):
        dumper.dump()

    assert [entry.array() for entry in samerun.load(tmp_path).entries] == [1]


@pytest.mark.parametrize(("dtype", "scale", "eps"), [("u1", 1, 1e-6), ("f4", 1000, 300)])
def test_a_small_change_in_an_image_is_a_difference(dumper, dumped, dtype, scale, eps):
    image = np.arange(256, dtype=dtype).reshape(16, 16) * scale
    dumper.add_tensor_data("x", image, Type.IMAGE_I)
    dumped()
    dumper.add_tensor_data("x", image, Type.IMAGE_I)
    dumper.compare_to_dumped_data(eps)

    dumper.reset_dump_count()
    image[3, 3] += scale * (1 if dtype == "u1" else 3)
    dumper.add_tensor_data("x", image, Type.IMAGE_I)
    with pytest.raises(ValueError, match=r"\[3, 3\]"):
        dumper.compare_to_dumped_data(eps)


def test_a_large_unsigned_number_is_not_its_negative_twin(dumper, dumped):
    dumper.add_tensor_data("x", np.uint64([2**64 - 1]), Type.JSON)
    dumped()
    dumper.add_tensor_data("x", np.int64([-1]), Type.JSON)

    with pytest.raises(ValueError, match="differs"):
        dumper.compare_to_dumped_data()


def test_each_count_has_an_action_of_its_own(dumper):
    fired = []
    for count in (2, 1, 7):
        dumper.perform_after_dump_count(count, lambda count=count: fired.append(count))

    dumper.dump()
    dumper.dump()
    dumper.set_dump_count(7)
    dumper.dump()

    assert fired == [1, 2, 7]


def test_an_override_names_a_key_by_its_text(dumper, dumped):
    data = {0: torch.ones(1), 1: torch.ones(1, 2)}

    dumper.add_tensor_data("x", data, Type.JSON, {"0": Type.BINARY}, None, {"1": (1, 0)})

    assert dumped() == {"x": {"0": "x.0.bin", "1": [[1], [1]]}}


def test_a_tensor_may_come_to_need_a_gradient_after_it_was_added(dumper, dumped):
    late, never = torch.ones(2), torch.ones(2)
    dumper.add_grad_data("w", [late, never], Type.BINARY)
    dumper.set_dump_type_for_all(Type.JSON)

    dumper.set_gradients((3 * late.requires_grad_() * never).sum())

    assert dumped("grads.json") == {"w": [[3, 3], "`.requires_grad == False`"]}


def test_dtypes_types_and_ranges_are_taken(dumper, dumped):
    data = [torch.half, int, torch.Size([2]), range(2)]

    dumper.add_tensor_data("x", data, Type.JSON)

    assert dumped() == {"x": ["torch.float16", "<class 'int'>", [2], [0, 1]]}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int32])
def test_pixels_are_rounded_as_torch_rounds_them(dumper, dumped, tmp_path, dtype):
    images = (torch.rand(40, 9, 9, generator=torch.Generator().manual_seed(0)) * 999).to(dtype)
    dumper.add_tensor_data("x", images, Type.IMAGE_I)

    dumped()

    for number, x in enumerate(images):
        with Image.open(tmp_path / "0" / f"[tensors.json]x.{number}.png") as image:
            wanted = (x - x.min()) * (255 / (x.max() - x.min()))
            assert np.array_equal(np.asarray(image), wanted.to(torch.uint8))
