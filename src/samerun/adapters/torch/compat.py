"""Every private name of torch that samerun uses, each with the reason why no public one serves.

tests/adapters/torch/test_compat.py checks each against the installed torch.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import nn
from torch._C._dynamo import eval_frame
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)
from torch.utils.data.dataloader import _BaseDataLoaderIter

# Modules. The public iterators drop repeats and None, are slower, and can be overridden.
own_parameters = attrgetter("_parameters")
own_buffers = attrgetter("_buffers")
own_children = attrgetter("_modules")
MODULE_BOOKKEEPING = frozenset({*vars(nn.Module()), "_compiled_call_impl"})
"""The attributes that torch gives every module, which a checkpoint must leave out."""
WRAPPED_AS = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}
"""Where each of torch's wrappers keeps its module. They share no way to ask."""

# The families of layers, which have no public base class.
NormBase = nn.modules.batchnorm._NormBase
DropoutBase = nn.modules.dropout._DropoutNd
ConvBase = nn.modules.conv._ConvNd

LoaderIterator: Any = _BaseDataLoaderIter
"""Made at the start of every pass over a DataLoader, also where a subclass has its own `iter`."""

# Tensors. A view's gradient goes to its base once it has been written to.
view_base = attrgetter("_base")
write_count = attrgetter("_version")
# Hooks have no public order, and `swap_tensors` detaches them without a word.
gradient_hooks = attrgetter("_backward_hooks")
ACCUMULATION_HOOKS = "_post_accumulate_grad_hooks"
local_tensor = attrgetter("_local_tensor")
"""A DTensor's shard. `to_local` would add a node to the autograd graph."""
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
"""Under `vmap` or `torch.func.grad`, a tensor has no storage to read."""
without_subclasses = torch._C.DisableTorchFunction
"""Reading even a tensor's shape would otherwise call the user's `__torch_function__`."""

# Autograd. Backward runs nodes from high numbers to low, which ties a node to its call.
next_node_number = torch._C._autograd._get_sequence_nr
node_number = methodcaller("_sequence_nr")
running_node: Callable[[], Any] = torch._C._current_autograd_node
node_outputs = attrgetter("_input_metadata")
"""The dtypes that an operation gave. Nothing else shows a cast inside a module."""
after_backward = torch.autograd.Variable._execution_engine.queue_callback
"""Runs a function when the current backward pass ends. There is no public hook for that."""
compiler_callback = eval_frame.get_eval_frame_callback
"""Not None between the graphs of compiled code, where `is_compiling` is already False."""


def in_backward() -> bool:
    """Whether this thread is inside a backward pass."""
    return torch._C._current_graph_task_id() != -1


def in_autograd_function() -> bool:
    """Whether this is the forward of an autograd Function, such as a reentrant checkpoint. Only
    that switches off both kinds of gradient."""
    enabled = torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled()
    return not (enabled or torch.is_inference_mode_enabled())


@contextmanager
def unnoticed() -> Iterator[None]:
    """Hide samerun's own tensor operations from the user's function and dispatch modes."""
    modes = _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()
    with without_subclasses(), modes:
        yield


def never_compile(function: Callable[..., Any]) -> None:
    """Treat a wrapper as torch treats its own `__call__`: the frame is never compiled for itself,
    and what it calls may be. `torch.compiler.disable` would break the user's graph."""
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


def is_tracing() -> bool:
    """Whether modules are being called to build a graph, with no values to be read. Each of
    torch's tracers keeps its own private state."""
    return bool(
        torch._C._get_tracing_state()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        or torch._ops._get_dispatch_mode_pre_dispatch(torch._C._TorchDispatchModeKey.PROXY)
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
        or torch._guards.CompileContext.try_get()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def graph_breaks_are_errors() -> bool:
    """Whether the code being traced is compiled with `fullgraph=True`. Only the tracer knows."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return bool(tracer.one_graph or tracer.error_on_graph_break)


def is_compile_wrapper(module: nn.Module) -> bool:
    """Whether `torch.compile(model)` returned this. Its class takes seconds to import."""
    return "_orig_mod" in module._modules


def is_compiled_in_place(module: nn.Module) -> bool:
    """Whether `module.compile()` has been called, which leaves no public mark."""
    return module._compiled_call_impl is not None


def has_compiled_forward(module: nn.Module) -> bool:
    """Whether the program did `module.forward = torch.compile(module.forward)`."""
    return hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")


def is_made_by_torch(module: nn.Module) -> bool:
    """Whether it is a graph of the compiler's, or one of DataParallel's short-lived copies."""
    graph = isinstance(module, torch.fx.GraphModule)
    return (
        (graph and _inside_compiled_code())
        or hasattr(module, "compile_subgraph_reason")
        or getattr(module, "_is_replica", False)
    )


def module_hooks(module: nn.Module) -> Iterator[tuple[str, list[Any]]]:
    """Yield each kind of hook that a module has. Hooks can be added, and not listed."""
    for name in ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks"):
        if hooks := vars(module).get(f"_{name}"):
            yield name, list(hooks.values())


def inner_schedulers(scheduler: object) -> Any:
    """Return the parts of a SequentialLR or ChainedScheduler, which have no getter."""
    return vars(scheduler).get("_schedulers", ())


def shard_offset(tensor: Any) -> tuple[int, ...]:
    """Return where a DTensor's shard starts. The public way to learn that is a collective."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset as locate

    return tuple(locate(tuple(tensor.shape), tensor.device_mesh, tensor.placements)[1])


def fsdp_parameters(module: Any) -> dict[tuple[int, str], Any]:
    """Return FSDP2's record of each parameter that `module` shards, by owner's id and name.

    While a module runs, its parameters are gathered copies, whose gradients are this rank's alone
    and are freed. The shard is what lasts, and only these records lead to it.
    """
    state = module._get_fsdp_state()
    groups = vars(state).get("_fsdp_param_groups") or filter(None, [state._fsdp_param_group])
    return {
        (id(owner), name): parameter
        for group in groups
        for parameter in group.fsdp_params
        for info in [parameter._module_info]
        for owner, name in zip(
            [info.module, *info.shared_modules],
            [info.param_name, *info.shared_param_names],
            strict=True,
        )
    }


set_compiler_callback = eval_frame.set_eval_frame
"""With None, keeps the compiler away from code that runs between two graphs."""


def loss_scale(scaler: Any) -> torch.Tensor | None:
    """Return a GradScaler's scale. `get_scale` would wait for the device."""
    scale: torch.Tensor | None = scaler._scale
    return scale


def _inside_compiled_code() -> bool:
    """The graphs that AOTAutograd makes carry no mark, so only their callers tell."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(f.f_globals.get("__name__", "").startswith("torch._functorch._aot") for f in frames)


def is_module_call(function: Any) -> bool:
    """Whether this is what `module.compile()` hands to the compiler."""
    return getattr(function, "__func__", None) is nn.Module._call_impl


def default_store() -> Any:
    """Return the key-value store that the ranks met through. It has no public getter."""
    return torch.distributed.distributed_c10d._get_default_store()


class DispatchMode(TorchDispatchMode):
    """Sees each operator below autograd. Torch documents its base class, in a private module."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or else torch.compile would run its code eagerly

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that would import the compiler, which takes seconds


dispatch_modes = _get_current_dispatch_mode_stack
function_modes = torch.overrides._get_current_function_mode_stack
"""The modes of this thread. Autograd hands them to its own threads, so a flag would not do."""
RUN_BACKWARD = "_engine_run_backward"
"""What `backward` and `grad` in `torch.autograd` both call, once function modes have had them."""
TENSOR_LOADERS = frozenset({"torch._utils", "torch.serialization", "torch.storage"})
"""The modules that make a tensor of a file's bytes, in the dtype that they were written in."""
is_zero_tensor = methodcaller("_is_zerotensor")
"""Forward-mode autograd has tensors of zeros with no memory behind them."""


def operator_schema(operator: Any) -> Any:
    """Return an operator's name and arguments; None for one like `cond`, which takes code."""
    return getattr(operator, "_schema", None)


@contextmanager
def iterating_over(loader: Any, batches: Callable[[], Iterator[Any]]) -> Iterator[None]:
    """Make `DataLoader.__iter__`, as a subclass's own `__iter__` calls it, give `batches()`."""
    persistent = loader.persistent_workers
    vars(loader).update(_get_iterator=batches, persistent_workers=False)
    try:
        yield
    finally:
        del vars(loader)["_get_iterator"]
        vars(loader)["persistent_workers"] = persistent
