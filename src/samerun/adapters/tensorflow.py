"""TensorFlow's tensors and variables, in eager code and in graphs."""

import sys
from collections.abc import Callable
from typing import Any

from samerun.adapters.nests import Gap
from samerun.adapters.registry import ancestry
from samerun.core.protocols import ArrayAdapter

tf: Any = sys.modules["tensorflow"]


class TensorFlowTensors(ArrayAdapter):
    library, is_tensor = "tensorflow", True

    def recognises(self, cls: type) -> bool:
        return not ancestry(cls).isdisjoint({"tensorflow.Tensor", "tensorflow.Variable"})

    def from_numpy(self, array: Any, device: str) -> Any:
        return tf.constant(array)

    def device(self, value: Any) -> str:
        return str(value.device.rpartition("device:")[2])

    def when_known(self, value: Any, receive: Callable[[Any], None]) -> None:
        if "tensorflow.EagerTensor" in ancestry(type(value)) or tf.executing_eagerly():
            receive(value)
        elif tf.__internal__.get_enclosing_xla_context() is not None:
            receive(Gap("it is inside a tf.function with jit_compile=True"))
        else:
            tf.numpy_function(receive, [value], [])


ADAPTERS = [TensorFlowTensors()]
