"""The interpreter accepts code that the compiler refuses. Compiling needs no GPU."""

PROGRAM = """
import numpy as np, ml_dtypes, triton
from triton.backends.compiler import GPUTarget
from samerun.adapters.torch.digests import batches, layout

reading = batches._constants(layout.numbers_of(np.dtype("bfloat16")))
for kernel, values in (batches.fold, ()), (batches.scan, reading), (batches.scan_small, reading):
    constants = dict(zip(kernel.arg_names[len(kernel.arg_names) - len(values):], values))
    types = {name: "constexpr" if name in constants else "i64" for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, types, constants)
    built = triton.compile(source, GPUTarget("cuda", 90, 32), batches._OPTIONS)
    print(built.asm["cubin"][1:4].decode())
"""


def test_the_kernels_compile_for_an_h100_without_a_warning(python, tmp_path):
    env = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}

    done = python("-W", "error::UserWarning", "-c", PROGRAM, env=env)

    assert done.stdout.split() == ["ELF"] * 3, done.stderr
