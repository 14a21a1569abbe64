"""Each private name of torch does what samerun takes it to do. A failure here means that this
release of torch has changed it: mend `compat.py`."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn

import samerun
from samerun.adapters.torch import compat

SOURCE = Path(samerun.__file__).parent
NOT_TORCH = {"_make", "_fields", "_replace", "_asdict", "_getframe"}


def test_no_other_file_uses_a_private_name_of_torch():
    found = []
    for path in {*SOURCE.glob("*/torch/*.py")} - {Path(compat.__file__)}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self":
                names = [node.attr]
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
            else:
                continue
            private = [n for n in names if n.startswith("_") and not n.endswith("__")]
            found += [(path.name, name) for name in private if name not in NOT_TORCH]

    assert found == []


def test_a_module_s_own_members():
    module = nn.Sequential(nn.BatchNorm1d(2))
    module.register_forward_hook(print)

    assert list(compat.own_children(module)) == ["0"]
    assert list(compat.own_parameters(module[0])) == ["weight", "bias"]
    assert "running_mean" in compat.own_buffers(module[0])
    assert list(compat.module_hooks(module)) == [("forward_hooks", [print])]
    assert set(vars(module)) <= compat.MODULE_BOOKKEEPING


@pytest.mark.parametrize(
    ("layer", "base"),
    [(nn.BatchNorm2d, "NormBase"), (nn.Dropout2d, "DropoutBase"), (nn.Conv1d, "ConvBase")],
)
def test_families_of_layers(layer, base):
    assert issubclass(layer, getattr(compat, base))


def test_loaders_and_schedulers():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    inner = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    chained = torch.optim.lr_scheduler.ChainedScheduler([inner])

    assert isinstance(iter(torch.utils.data.DataLoader([1])), compat.LoaderIterator)
    assert list(compat.inner_schedulers(chained)) == [inner]


def test_views_and_hooks():
    leaf = torch.ones(4, requires_grad=True)
    base = leaf * 2
    view, before = base[:2], compat.write_count(base)
    view.mul_(2)
    leaf.register_hook(print)
    leaf.register_post_accumulate_grad_hook(len)

    assert compat.view_base(view) is base
    assert compat.write_count(base) > before
    assert list(compat.gradient_hooks(leaf).values()) == [print]
    assert list(getattr(leaf, compat.ACCUMULATION_HOOKS).values()) == [len]


def test_autograd_s_nodes():
    seen, number = [], compat.next_node_number()
    result = torch.ones(1, requires_grad=True).bfloat16()

    def hook(*_):
        seen.extend([compat.in_backward(), compat.node_number(compat.running_node())])
        compat.after_backward(lambda: seen.append("end"))

    result.grad_fn.register_hook(hook)
    result.backward()

    assert (seen, compat.in_backward()) == ([True, number, "end"], False)
    assert compat.node_outputs(result.grad_fn)[0].dtype == torch.bfloat16


def test_autograd_functions_and_transforms():
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            seen.append(compat.in_autograd_function())
            return x

    Probe.apply(torch.ones(1))
    with torch.no_grad():
        seen.append(compat.in_autograd_function())
    torch.vmap(lambda x: seen.append(compat.is_transformed(x)) or x)(torch.ones(2))

    assert seen == [True, False, True]


def test_modes_do_not_see_what_is_unnoticed():
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter, torch.device("meta"), compat.unnoticed():
        product = torch.ones(2, 2) @ torch.ones(2, 2)

    assert (counter.get_total_flops(), product.is_meta) == (0, False)


def test_tracers():
    from torch.fx.experimental.proxy_tensor import make_fx

    seen = [compat.is_tracing()]
    make_fx(lambda x: seen.append(compat.is_tracing()) or x)(torch.ones(1))

    assert seen == [False, True]


def test_the_compiler():
    from samerun.adapters.torch.compiling import forbids_graph_breaks

    graphs, callbacks = [], []

    def skipped(x):
        callbacks.append(compat.compiler_callback())
        return x + 1

    compat.never_compile(skipped)
    torch.compile(skipped, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
    strict = torch.compile(lambda x: x + forbids_graph_breaks(), backend="eager", fullgraph=True)
    plain, in_place, forward = (nn.ReLU() for _ in range(3))
    in_place.compile()
    forward.forward = torch.compile(forward.forward)
    wrapper = torch.compile(plain)

    assert (graphs, callbacks[0] is None, compat.compiler_callback()) == ([], False, None)
    assert strict(torch.zeros(1)) == 1
    assert getattr(wrapper, compat.WRAPPED_AS[type(wrapper).__name__]) is plain
    for asks, module in [
        (compat.is_compile_wrapper, wrapper),
        (compat.is_compiled_in_place, in_place),
        (compat.has_compiled_forward, forward),
    ]:
        assert (asks(module), asks(plain)) == (True, False)


def test_modules_that_torch_makes():
    graphs = []
    torch.compile(torch.sin, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))

    assert compat.is_made_by_torch(graphs[0])
    assert compat.is_made_by_torch(nn.ReLU()._replicate_for_data_parallel())
    assert not compat.is_made_by_torch(nn.ReLU())


def test_the_scale_the_callback_and_a_module_s_own_call():
    scaler, module = torch.amp.GradScaler("cpu", 8.0), nn.ReLU()
    scaler.scale(torch.ones(1))

    assert compat.loss_scale(scaler) == 8
    assert compat.set_compiler_callback(None) is None
    assert compat.is_module_call(module._call_impl)
    assert not compat.is_module_call(module.forward)


def test_shards(python, script):
    source = """
        import torch, torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        from samerun.adapters.torch import compat

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model = fully_shard(torch.nn.Linear(2, 3), mesh=dist.init_device_mesh("cpu", (1,)))
        shard = compat.fsdp_parameters(model)[id(model), "weight"].sharded_param
        print(shard is model.weight, compat.shard_offset(shard), type(compat.local_tensor(shard)))
        assert compat.default_store().add('count', 1) == 1
        dist.destroy_process_group()
    """
    done = python(script(source), env={"GLOO_SOCKET_IFNAME": "lo"})

    assert (done.stdout, done.returncode) == ("True (0, 0) <class 'torch.Tensor'>\n", 0)


def test_a_dispatch_mode_hears_both_passes(monkeypatch):
    heard, engine = [], getattr(torch.autograd, compat.RUN_BACKWARD)

    class Mode(compat.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            heard.append(compat.operator_schema(func).name)
            return func(*args, **kwargs or {})

    def run_backward(*args, **kwargs):
        with Mode() as mode:
            assert compat.dispatch_modes() == [mode]
            return engine(*args, **kwargs)

    monkeypatch.setattr(torch.autograd, compat.RUN_BACKWARD, run_backward)
    x = torch.ones((), requires_grad=True)
    x.sin().backward()
    torch.autograd.grad(x.cos(), x)

    assert {"aten::cos", "aten::sin"} <= set(heard)
    assert not compat.is_zero_tensor(x)
    assert all(hasattr(torch, name.partition(".")[2]) for name in compat.TENSOR_LOADERS)
    with torch.overrides.BaseTorchFunctionMode() as mode:
        assert mode in compat.function_modes()


def test_a_loader_s_iterator_can_be_swapped():
    loader = torch.utils.data.DataLoader([1], collate_fn=sum)

    with compat.iterating_over(loader, lambda: iter("ab")):
        assert list(loader) == ["a", "b"]
    assert list(loader) == [1]


def test_an_old_torch_gets_one_clear_message():
    for version in ("2.9.0", "2.10.0a0+git1", "3.0"):
        samerun.adapters.torch.check_version(version)
    with pytest.raises(samerun.SamerunError, match=r"torch 2\.9 or later, and this is 2\.8\.0"):
        samerun.adapters.torch.check_version("2.8.0+cu128")
