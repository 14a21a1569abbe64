"""What matters in the frameworks' own objects. A framework is touched only if it is loaded."""

import math
import re
import sys
from typing import Any

import xxhash

from samerun.adapters.registry import adapter_for, ancestry, loaded_type


def is_tensor(cls: Any) -> bool:
    """Whether `cls` is a tensor or variable type of any framework."""
    return (adapter := adapter_for(cls)) is not None and adapter.is_tensor


def is_frame(cls: Any) -> bool:
    """Whether `cls` is a pandas DataFrame or Series."""
    return "pandas.NDFrame" in ancestry(cls)


def is_torch_module(cls: Any) -> bool:
    """Whether `cls` is a torch module, and not a Keras layer that runs on torch."""
    return "torch.Module" in ancestry(cls) and "keras.Layer" not in ancestry(cls)


def dtype_name(tensor: Any) -> str:
    """Return a tensor's dtype as NumPy would name it."""
    return str(getattr(tensor.dtype, "name", tensor.dtype)).removeprefix("torch.")


def ones(framework: str, shape: tuple[int, ...], dtype: str, device: str) -> Any:
    """Return a tensor of ones."""
    module = sys.modules[framework]
    if framework == "torch":
        return module.ones(shape, dtype=getattr(module, dtype), device=device)
    if framework == "tensorflow":
        with module.device(device):
            return module.ones(shape, dtype)
    if framework == "jax":
        return module.device_put(module.numpy.ones(shape, dtype), module.devices(device)[0])
    return module.ones(shape, dtype)


def inline(value: Any) -> Any:
    """Return a dtype, device or NumPy scalar as plain data, and None for any other value."""
    names = ancestry(type(value))
    if names & {
        "numpy.dtype",
        "torch.dtype",
        "torch.device",
        "torch.layout",
        "torch.memory_format",
    }:
        return str(value)
    if "tensorflow.DType" in names:
        return value.name
    if names & {"tensorflow.TypeSpec", "tensorflow.TensorShape"}:
        return str(value)
    if "numpy.generic" in names:
        return value.item() if value.dtype.itemsize <= 8 and value.dtype.kind != "M" else str(value)
    if type(value) is type and issubclass(value, loaded_type("numpy", "generic")):
        return value.__name__
    return None


def settings(value: Any) -> dict[str, Any] | None:
    """Return what sets up a framework's object, or None where its public attributes say it."""
    names = ancestry(type(value))
    if "torch.Optimizer" in names:
        groups = [
            {
                **{k: v for k, v in group.items() if k not in ("params", "param_names")},
                "params": len(group["params"]),
            }
            for group in value.param_groups
        ]
        return groups[0] if len(groups) == 1 else {"param_groups": groups}
    if "torch.Generator" in names:
        return {"seed": torch_seed(value.initial_seed())}
    if "numpy.Generator" in names or "numpy.RandomState" in names or "random.Random" in names:
        return {"state": _random_state_hash(value)}
    if "transformers.PreTrainedConfig" in names or "transformers.PretrainedConfig" in names:
        public = {name: item for name, item in vars(value).items() if name[0] != "_"}
        attention = vars(value).get("_attn_implementation_internal")
        return {
            **public,
            "name_or_path": vars(value).get("_name_or_path"),
            "attn_implementation": attention,
        }
    if "transformers.PreTrainedTokenizerBase" in names:
        return {
            "name_or_path": value.name_or_path,
            "padding_side": value.padding_side,
            **value.init_kwargs,
        }
    if "transformers.RemoveColumnsCollator" in names:  # Trainer lists these in the order of a set
        return {
            "data_collator": value.data_collator,
            "columns": sorted(value.signature_columns or ()),
        }
    if "tensorflow.DatasetV2" in names:
        return _dataset_settings(value)
    if names & {"keras.Layer", "keras.BaseOptimizer", "keras.LearningRateSchedule", "keras.Loss"}:
        return _keras_settings(value, names)
    return None


def torch_seed(seed: int) -> int | str:
    """Return a seed that someone chose. The one that torch draws for itself is far larger."""
    return seed if seed < 2**40 else "unseeded"


def _random_state_hash(generator: Any) -> str:
    if hasattr(generator, "bit_generator"):
        state = generator.bit_generator.state
    else:
        state = (
            generator.getstate()
            if hasattr(generator, "getstate")
            else generator.get_state()[1].tolist()
        )
    return xxhash.xxh3_64_hexdigest(repr(state).encode())


def _dataset_settings(dataset: Any) -> dict[str, Any]:
    """A tf.data step keeps its arguments private, beside the machinery that runs it."""
    found: dict[str, Any] = {"element_spec": dataset.element_spec}
    for name, item in vars(dataset).items():
        if "tensorflow.StructuredFunctionWrapper" in ancestry(type(item)):
            item = item._func
        elif re.search(
            "variant|graph|options|structure|track|^_self|_name$|spec|metadata|deprecat", name
        ):
            continue
        elif (
            is_tensor(type(item))
            and not item.shape.rank
            and item.dtype.name not in ("variant", "resource")
        ):
            item = item.numpy()
        found[name.lstrip("_")] = item
    return found


def _keras_settings(value: Any, names: frozenset[str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    children = list(value._flatten_layers(False, False)) if "keras.Layer" in names else []
    if not names & {"keras.Functional", "keras.Sequential"}:
        try:
            found = dict(value.get_config())
        except Exception:
            found = {name: item for name, item in vars(value).items() if name[0] != "_"}
    # Keras numbers the names it makes up, by how many layers the process has built.
    found.pop("name", None)
    if isinstance(found.get("dtype"), dict):
        found["dtype"] = value.dtype_policy.name
    if "keras.Lambda" in names:
        found["function"] = value.function
    if children:
        found = {k: v for k, v in found.items() if not (isinstance(v, dict) and "class_name" in v)}
        found["layers"] = children
    elif "keras.Layer" in names and value.weights:
        found["weights"] = {w.name: f"{w.dtype}{list(w.shape)}" for w in value.weights}
    if "keras.Layer" in names and getattr(value, "optimizer", None) is not None:
        found |= {"optimizer": value.optimizer, "loss": value.loss}
    return found


def frame_settings(frame: Any) -> dict[str, Any]:
    """Return a pandas object's shape, columns and hash."""
    hash_rows = sys.modules["pandas"].util.hash_pandas_object
    try:
        rows = hash_rows(frame)
    except TypeError:  # cells that hold lists
        rows = hash_rows(frame.map(_cell_text))
    types = frame.dtypes.items() if frame.ndim == 2 else [(frame.name, frame.dtype)]
    columns = {str(name): str(dtype) for name, dtype in types}
    return {
        "shape": list(frame.shape),
        "columns": columns,
        "hash": xxhash.xxh3_64_hexdigest(rows.to_numpy().tobytes()),
    }


def _cell_text(cell: Any) -> str:
    """An array's own text is rounded, and leaves out the middle of a long one."""
    return str(cell.tolist() if hasattr(cell, "tolist") else cell)


def count_parameters(layer: Any, counted: set[int]) -> int | None:
    """Return the elements of a torch or Keras layer's own parameters, leaving out those whose id
    is in `counted`, which gains the others. None for any other object."""
    if is_torch_module(type(layer)):
        from samerun.adapters.torch.compat import own_parameters

        lazy = loaded_type("torch.nn.parameter", "UninitializedParameter")
        own = [
            p for p in own_parameters(layer).values() if p is not None and not isinstance(p, lazy)
        ]
    elif "keras.Layer" in ancestry(type(layer)):
        own = layer._trainable_variables
    else:
        return None
    fresh = {id(parameter): parameter for parameter in own if id(parameter) not in counted}
    counted.update(fresh)
    return sum(math.prod(parameter.shape) for parameter in fresh.values())
