"""Making each framework's tensors from arrays, and writing arrays into live ones."""

from typing import Any

from samerun.adapters.registry import adapter_named, adapter_of, ancestry, loaded_adapters
from samerun.core.errors import StateError

_VARIABLES = {"tensorflow.Variable", "keras.Variable", "keras.KerasVariable"}


def is_variable(value: Any) -> bool:
    """Whether a tensor is a weight, which must keep its shape and identity."""
    return bool(_VARIABLES & ancestry(type(value))) or bool(getattr(value, "requires_grad", False))


def is_writable(value: Any) -> bool:
    """Whether `write` can change this tensor in place."""
    names = ancestry(type(value))
    return bool(
        value.flags.writeable if "numpy.ndarray" in names else names & {"torch.Tensor", *_VARIABLES}
    )


def origin(tensor: Any) -> list[str]:
    """Return the framework and device that `make` needs to make this tensor's like."""
    if _VARIABLES & ancestry(type(tensor)):
        return ["numpy", "cpu"]
    device, framework = adapter_of(tensor).device(tensor), adapter_of(tensor).library
    if framework == "torch" and (tensor.is_quantized or tensor.is_nested or tensor.is_meta):
        raise TypeError("a quantised, nested or meta tensor cannot be restored")
    return [framework, device, *(["sparse"] if getattr(tensor, "is_sparse", False) else [])]


def make(array: Any, framework: str, device: str, layout: str = "", *, copy: bool = True) -> Any:
    """Return `array` as a tensor. Without `copy`, it is only fit to be read."""
    if framework != "torch" and framework not in {a.library for a in loaded_adapters()}:
        raise StateError(f"it holds a tensor of {framework}, which has not been imported")
    adapter = adapter_named(framework)
    tensor = adapter.from_numpy(array.copy(), device) if copy else adapter.from_numpy(array, "cpu")
    return tensor.to_sparse() if layout else tensor


def write(live: Any, array: Any) -> None:
    """Overwrite a tensor of the same shape and dtype."""
    if _VARIABLES & ancestry(type(live)):
        live.assign(array.copy())
    elif "torch.Tensor" in ancestry(type(live)):
        live.detach().copy_(make(array, "torch", "cpu", "sparse" * live.is_sparse, copy=False))
    else:
        live[...] = array


def held_variables(value: Any) -> list[Any] | None:
    """Return the variables of a Keras or TensorFlow object, or None for any other value."""
    names = ancestry(type(value))
    if names & {"keras.Layer", "keras.BaseOptimizer", "keras.Metric", "tensorflow.Module"}:
        return list(value.variables)
    if "keras.SeedGenerator" in names or "tensorflow.Generator" in names:
        return [value.state]
    return None


def build_optimizer(optimizer: Any, count: int, models: list[Any]) -> None:
    """A fresh Keras optimizer has no slots until its first step, so make them from its model."""
    if (
        "keras.BaseOptimizer" in ancestry(type(optimizer))
        and not optimizer.built
        and count > len(optimizer.variables)
    ):
        keras_models = [model for model in models if "keras.Model" in ancestry(type(model))]
        own = [model for model in keras_models if getattr(model, "optimizer", None) is optimizer]
        if len(own or keras_models) == 1:
            optimizer.build((own or keras_models)[0].trainable_variables)
