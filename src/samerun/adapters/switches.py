"""The frameworks' global settings that change numbers. Reading them initialises nothing."""

import sys
from collections.abc import Callable
from typing import Any

from samerun.adapters.objects import torch_seed


def switches() -> dict[str, Any]:
    """Return the settings of each loaded framework, as they are in this thread now."""
    readers = {"torch": _torch, "jax": _jax, "tensorflow": _tensorflow, "keras": _keras}
    found = {}
    for name, reader in readers.items():
        if name in sys.modules:
            found[name] = {key: _attempt(read) for key, read in reader(sys.modules[name]).items()}
    return found


def _attempt(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except Exception:  # a setting that this release lacks, or refuses to give
        return None


def _torch(torch: Any) -> dict[str, Callable[[], Any]]:
    def autocast() -> dict[str, str]:
        enabled = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu"))
        return {device: str(torch.get_autocast_dtype(device)) for device in enabled}

    def attention() -> list[str]:
        names = ("flash", "mem_efficient", "math", "cudnn")
        return [name for name in names if getattr(torch.backends.cuda, f"{name}_sdp_enabled")()]

    def gpus() -> list[str]:
        count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        return [torch.cuda.get_device_name(index) for index in range(count)]

    return {
        "float32_matmul_precision": lambda: torch.get_float32_matmul_precision(),
        "cuda_matmul_fp32_precision": lambda: torch.backends.cuda.matmul.fp32_precision,
        "cudnn_conv_fp32_precision": lambda: torch.backends.cudnn.conv.fp32_precision,
        "reduced_precision_reduction": lambda: [
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        ],
        "autocast": autocast,
        "default_dtype": lambda: str(torch.get_default_dtype()),
        "deterministic_algorithms": lambda: torch.are_deterministic_algorithms_enabled(),
        "cudnn_enabled": lambda: torch.backends.cudnn.enabled,
        "cudnn_benchmark": lambda: torch.backends.cudnn.benchmark,
        "cudnn_deterministic": lambda: torch.backends.cudnn.deterministic,
        "mkldnn_enabled": lambda: torch.backends.mkldnn.enabled,
        "attention_backends": attention,
        "attention_fast_path": lambda: torch.backends.mha.get_fastpath_enabled(),
        "threads": lambda: torch.get_num_threads(),
        "seed": lambda: torch_seed(torch.initial_seed()),
        "cuda": lambda: torch.version.cuda,
        "gpus": gpus,
    }


def _jax(jax: Any) -> dict[str, Callable[[], Any]]:
    return {
        "enable_x64": lambda: jax.config.jax_enable_x64,
        "default_matmul_precision": lambda: jax.config.jax_default_matmul_precision,
        "default_prng_impl": lambda: jax.config.jax_default_prng_impl,
    }


def _tensorflow(tf: Any) -> dict[str, Callable[[], Any]]:
    return {
        "tf32": lambda: tf.config.experimental.tensor_float_32_execution_enabled(),
        "threads": lambda: tf.config.threading.get_intra_op_parallelism_threads(),
        "seed": lambda: sys.modules["tensorflow.python.eager.context"].global_seed(),
    }


def _keras(keras: Any) -> dict[str, Callable[[], Any]]:
    return {
        "backend": lambda: keras.backend.backend(),
        "floatx": lambda: keras.config.floatx(),
        "dtype_policy": lambda: keras.config.dtype_policy().name,
    }
