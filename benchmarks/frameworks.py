"""Ports to JAX and exports to ONNX against their torch originals, and the cost of watching JAX.

Give some of `speed`, `ports` and `onnx` to run only those. `onnx` downloads all-MiniLM-L6-v2.
"""

import sys
import time

import numpy as np
import torch
from harness import report, scratch

import samerun


def recorded(path, model, program):
    with samerun.record(path, overwrite=True) as run, torch.no_grad():
        run.watch(model)
        program()
    return path


def blamed(result):
    return result.culprit.module if result.culprit else f"({result.verdict})"


def ports(folder):
    from framework_cases import FAULTS, LIBRARIES, original, port

    def compared(reference, library, model, batch, fault=None):
        ported, weights, apply, x = port(library, model, batch, fault)
        candidate = recorded(folder / "port", ported, lambda: apply(weights, x))
        return samerun.compare(reference, candidate, align=True)

    clean, right = [], []
    for name, faults in FAULTS.items():
        model, batch = original(name)
        reference = recorded(folder / "torch", model, lambda: model(batch))  # noqa: B023
        for library in LIBRARIES:
            result = compared(reference, library, model, batch)
            clean.append(result.verdict == "close")
            if not clean[-1]:
                print(f"  {library} {name}, clean: {blamed(result)}")
            for fault, module in faults.items():
                found = blamed(compared(reference, library, model, batch, fault))
                right.append(found == module)
                if not right[-1]:
                    print(f"  {library} {name}, {fault}: {found!r}, not {module!r}")
    report(f"Clean ports that pass, of {len(clean)}", 100 * np.mean(clean), "%", at_least=100)
    report(f"Faults at the right module, of {len(right)}", 100 * np.mean(right), "%", at_least=90)


def speed(folder):
    import jax
    import optax
    from framework_cases import original, port

    model, _ = original("transformer", width=256, depth=4, length=128, words=1000)
    ported, weights, apply, x = port("Linen", model, torch.randint(1000, (8, 128)))
    optimizer = optax.adamw(1e-3)

    @jax.jit
    def step(weights, state):
        def loss(weights):
            return optax.softmax_cross_entropy_with_integer_labels(apply(weights, x), x).mean()

        updates, state = optimizer.update(jax.grad(loss)(weights), state, weights)
        return optax.apply_updates(weights, updates), state

    def medians():
        """Return a step's wall and CPU time. The first compiles."""
        carried, times = (weights, optimizer.init(weights)), []
        for _ in range(12):
            start = time.perf_counter(), time.process_time()
            carried = jax.block_until_ready(step(*carried))
            samerun.step()
            times.append((time.perf_counter() - start[0], time.process_time() - start[1]))
        return np.median(times, axis=0)

    plain = medians()
    with samerun.record(folder / "speed", level="digest") as run:
        run.watch(ported)
        watched = medians()
    for what, ratio in zip(("wall", "CPU"), watched / plain, strict=True):
        report(f"A jitted training step as digests, over the plain step: {what}", ratio, at_most=2)


def onnx(folder):
    import onnx
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from transformers import AutoModel, AutoTokenizer

    name, exports = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
    model = AutoModel.from_pretrained(name, add_pooling_layer=False).eval()  # the export has none
    texts = ["Is this the same run?", "A port that gives other numbers has a fault somewhere."]
    batch = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    reference = recorded(folder / "torch", model, lambda: model(**batch))

    def compared(source):
        session = onnxruntime.InferenceSession(source)
        feed = {key: value.numpy() for key, value in batch.items()}
        candidate = recorded(folder / "onnx", session, lambda: session.run(None, feed))
        return samerun.compare(reference, candidate, align=True)

    def scaled(tensor, factor):
        array = onnx.numpy_helper.to_array(tensor)
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(array * factor), tensor.name))

    def changed(node_name, change):
        graph = onnx.load(path)
        node = next(node for node in graph.graph.node if node.name == node_name)
        stored = [tensor for tensor in graph.graph.initializer if tensor.name in node.input]
        if isinstance(change, int):
            node.attribute[0].i = change
        else:
            scaled(stored[0] if stored else node.attribute[0].t, change)
        return graph.SerializeToString()

    path = hf_hub_download(exports, "onnx/model.onnx")
    report("The published export is close", compared(path).verdict == "close", "", at_least=1)
    faults = [
        ("/encoder/layer.2/attention/self/Softmax", 2),
        ("/encoder/layer.4/attention/self/Constant_12", 1.05),
        ("/encoder/layer.1/output/LayerNorm/Constant_1", 1e9),
        ("/encoder/layer.3/intermediate/intermediate_act_fn/Constant", 1.01),
        ("/encoder/layer.5/attention/self/value/MatMul", 1.01),
        ("/encoder/layer.0/output/dense/Add", 1.5),
        ("/embeddings/position_embeddings/Gather", 1.01),
    ]
    right = []
    for node, change in faults:
        found = blamed(compared(changed(node, change)))
        right.append(found == ".".join(node.split("/")[1:-1]))
        if not right[-1]:
            print(f"  {node}: {found}")
    report(
        f"Changed nodes at the right module, of {len(right)}",
        100 * np.mean(right),
        "%",
        at_least=100,
    )

    result = compared(hf_hub_download(exports, "onnx/model_quantized.onnx"))
    arrays = {entry.name: entry.array() for entry in samerun.load(result.candidate).entries}

    def own_loss(path):
        """Give the torch module the quantised graph's input, and compare the outputs."""
        with torch.no_grad():
            exact = model.get_submodule(path)(torch.tensor(arrays[f"{path}.input.0"])).numpy()
        return np.linalg.norm(arrays[f"{path}.output"] - exact) / np.linalg.norm(exact)

    off = [abs(loss.error / own_loss(loss.module) - 1) for loss in result.losses]
    report(f"Worst error in the losses of {len(off)} quantised modules", 100 * max(off), "%")
    for loss in result.losses[:3]:
        print(f"  {loss.module}: {loss.error:.3f}")


if __name__ == "__main__":
    for part in (speed, ports, onnx):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            with scratch() as place:
                part(place)
