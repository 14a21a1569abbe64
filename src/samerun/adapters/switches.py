"""The frameworks' global settings that change numbers. Reading them initialises nothing."""

import sys
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

from samerun.adapters.objects import torch_seed

_TORCH_BACKENDS = (
    "fp32_precision",
    "cuda.matmul.fp32_precision",
    "cuda.matmul.allow_fp16_accumulation",
    "cuda.matmul.allow_fp16_reduced_precision_reduction_split_k",
    "cuda.matmul.allow_bf16_reduced_precision_reduction_split_k",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.benchmark_limit",
    "cudnn.deterministic",
    "miopen.immediate",
    "mkldnn.enabled",
    "mkldnn.deterministic",
    "mkldnn.allow_tf32",
    "mkldnn.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.rnn.fp32_precision",
    "opt_einsum.enabled",
    "opt_einsum.strategy",
    "quantized.engine",
)
"""Attributes of `torch.backends`. Each is stored with underscores in place of its dots."""
_JAX_OPTIONS = (
    "enable_x64", "default_matmul_precision", "default_prng_impl", "threefry_partitionable",
    "numpy_dtype_promotion", "disable_jit",
)  # fmt: skip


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

    def library(preferred: Callable[[], Any]) -> str | None:
        return preferred().name if torch.cuda.is_initialized() else None  # asking may start CUDA

    def gpus() -> list[str]:
        count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        return [torch.cuda.get_device_name(index) for index in range(count)]

    return {
        "float32_matmul_precision": lambda: torch.get_float32_matmul_precision(),
        **{
            path.replace(".", "_"): partial(attrgetter(f"backends.{path}"), torch)
            for path in _TORCH_BACKENDS
        },
        "reduced_precision_reduction": lambda: [
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        ],
        "autocast": autocast,
        "default_dtype": lambda: str(torch.get_default_dtype()),
        "deterministic_algorithms": lambda: torch.are_deterministic_algorithms_enabled(),
        "fill_uninitialized_memory": lambda: torch.utils.deterministic.fill_uninitialized_memory,
        "flush_denormal": _flushes_denormals,
        "cpu_capability": lambda: torch.backends.cpu.get_cpu_capability(),
        "blas_library": lambda: library(torch.backends.cuda.preferred_blas_library),
        "linalg_library": lambda: library(torch.backends.cuda.preferred_linalg_library),
        "attention_math_reduced_precision": lambda: (
            torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
        ),
        "attention_backends": attention,
        "attention_fast_path": lambda: torch.backends.mha.get_fastpath_enabled(),
        "threads": lambda: torch.get_num_threads(),
        "seed": lambda: torch_seed(torch.initial_seed()),
        "cuda": lambda: torch.version.cuda,
        "gpus": gpus,
    }


def _flushes_denormals(smallest: float = sys.float_info.min) -> bool:
    """`set_flush_denormal` has no getter. It sets the processor's mode, which Python shares."""
    return smallest / 2 == 0


def _jax(jax: Any) -> dict[str, Callable[[], Any]]:
    def option(name: str) -> Any:
        value = getattr(jax.config, f"jax_{name}")
        return getattr(value, "value", value)  # some are enums

    return {name: partial(option, name) for name in _JAX_OPTIONS}


def _tensorflow(tf: Any) -> dict[str, Callable[[], Any]]:
    return {
        "tf32": lambda: tf.config.experimental.tensor_float_32_execution_enabled(),
        "xla": lambda: tf.config.optimizer.get_jit(),
        "graph_options": lambda: tf.config.optimizer.get_experimental_options(),
        "threads": lambda: tf.config.threading.get_intra_op_parallelism_threads(),
        "seed": lambda: sys.modules["tensorflow.python.eager.context"].global_seed(),
    }


def _keras(keras: Any) -> dict[str, Callable[[], Any]]:
    return {
        "backend": lambda: keras.backend.backend(),
        "floatx": lambda: keras.config.floatx(),
        "dtype_policy": lambda: keras.config.dtype_policy().name,
    }
