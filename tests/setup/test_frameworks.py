import copy
import io

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
import transformers
from models import Net

from samerun import InputSpec, describe, trace_model, traceable


def test_a_traced_torch_model(tmp_path):
    weights = tmp_path / "weights.pt"
    weights.write_bytes(b"one")
    model = trace_model(
        Net(), Net, [torch.optim.SGD, lambda p: torch.optim.Adam(p)], weights, index=1
    )
    weights.write_bytes(b"two")

    tables = {table.id: table for table in model.fe_summary()}

    assert tables["Net.optimizer_fn"].arguments["source"] == "lambda p: torch.optim.Adam(p)"
    assert tables["Net.blocks.1.norm"].arguments["eps"] == 1e-5
    later = trace_model(Net(), Net, weights_path=weights).fe_summary()[0]
    assert tables["Net"].attributes["weights_hash"] != later.attributes["weights_hash"]
    torch.save(model, io.BytesIO())
    twin = copy.deepcopy(model).eval()
    assert (twin.fe_summary()[0].arguments["training"], model.training) == (False, True)


def test_a_traceable_module_shows_later_changes():
    @traceable
    class Norm(torch.nn.LayerNorm):
        pass

    norm = Norm(4)
    norm.eps = 0.1

    table = describe(norm).tables[0]

    assert (table.arguments["eps"], table.attributes["eps"], table.kind) == (1e-5, 0.1, "model")


def test_a_keras_model_reads_the_same_each_time_it_is_built():
    def build(units=3):
        layers = [
            keras.Input((2,)),
            keras.layers.Dense(units, "relu"),
            keras.layers.Lambda(lambda x: x * 2),
        ]
        model = keras.Sequential(layers)
        model.compile(keras.optimizers.Adam(0.5), "mse")
        return trace_model(model, build)

    setup = describe(build())

    assert setup.to_json() == describe(build()).to_json() != describe(build(4)).to_json()
    assert setup["Sequential.optimizer"].arguments["learning_rate"] == 0.5
    assert "lambda x: x * 2" in setup.to_json()
    assert build().fe_summary()[0].kind == "model"


def test_a_tf_dataset_shows_its_steps_without_running():
    def build(size):
        data = tf.data.Dataset.from_tensor_slices(np.arange(99)).map(lambda x: x + 1)
        return describe(data.shuffle(10, seed=5).batch(size))

    setup = build(4)

    assert [table.kind for table in setup.tables].count("data") == 4
    assert setup.tables[0].arguments["batch_size"] == 4
    assert "lambda x: x + 1" in setup.to_json()
    assert setup.to_json() == build(4).to_json()


def test_a_hugging_face_config():
    config = transformers.GPT2Config(n_layer=3, attn_implementation="eager")

    arguments = describe(config).tables[0].arguments

    assert (arguments["n_layer"], arguments["attn_implementation"]) == (3, "eager")


@pytest.mark.parametrize(
    "tensor", [torch.zeros(2, 3, dtype=torch.bfloat16), tf.zeros((2, 3), tf.int32)]
)
def test_input_specs_keep_framework_and_container(tensor):
    output = transformers.modeling_outputs.BaseModelOutput(last_hidden_state=tensor)

    dummy = InputSpec.of((output,)).dummy()[0]

    assert type(dummy) is type(output)
    assert (dummy.last_hidden_state.dtype, float(dummy[0][1, 2])) == (tensor.dtype, 1)


def test_a_change_inside_a_frames_array_cell_shows():
    pandas = pytest.importorskip("pandas")
    one, other = (pandas.DataFrame({"embedding": [np.eye(1, 2000, k)[0]]}) for k in (900, 901))

    assert describe(one).to_json() != describe(other).to_json()
