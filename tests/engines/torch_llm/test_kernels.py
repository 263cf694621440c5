import os
import subprocess
import sys
from pathlib import Path

import pytest

CASES = Path(__file__).with_name("kernel_cases.py")


def run_cases(**environment):
    """Triton chooses between compiling and interpreting when it is first imported."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", CASES]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_gpu_path_under_tritons_interpreter():
    run_cases(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


@pytest.mark.gpu
def test_the_gpu_path_on_a_gpu():
    run_cases(TRITON_INTERPRET="0")


def build(kernel, types, constants, capability, **options):
    import triton
    from triton.backends.compiler import GPUTarget

    signature = {name: "constexpr" if name in constants else types.get(name, "i32") for name in kernel.arg_names}
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(signature.values()) if kind[0] == "*"}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


@pytest.mark.parametrize(
    ("capability", "dtype", "dim", "launch", "shared_memory"),
    [(90, "*bf16", 128, 0, 227 * 1024), (75, "*fp16", 96, -1, 64 * 1024)],
    ids=["H100, the tuned launch", "T4, the smallest"],
)
def test_the_kernels_compile_for_a_gpu_and_fit_its_shared_memory(capability, dtype, dim, launch, shared_memory):
    from flyteplugins.batching.engines.torch_llm import kernel_attention, kernels

    types = dict.fromkeys(["Q", "K", "V", "KEYS", "VALUES", "OUT"], dtype) | {"scale": "fp32"}
    types |= dict.fromkeys(["ITEMS", "TABLE", "SLOTS"], "*i32")
    sizes = {"KV_HEADS": 8, "DIM": dim, "WIDTH": 128}
    assert build(kernels.store, types, sizes, capability).asm["cubin"]
    for rows, launches in (16, kernel_attention.DECODE_LAUNCHES), (64, kernel_attention.PREFILL_LAUNCHES):
        keys, warps, stages = launches[launch]
        constants = sizes | {"WINDOW": 4096, "SOFTCAP": 50.0, "GROUP": 4, "ROWS": rows, "COLS": keys, "PAGE": 16}
        built = build(kernels.attend, types, constants, capability, num_warps=warps, num_stages=stages)
        assert 0 < built.metadata.shared <= shared_memory
    types = {"PROBS": "*fp32", "LIMITS": "*fp32", "STATES": "*i64", "OUT": "*i64"}
    constants = {"VOCAB": 151_936, "BLOCK": 4096, "MULTIPLIER": 48_271, "MODULUS": 2**31 - 1}
    assert build(kernels.draw, types, constants, capability, num_warps=8).asm["cubin"]
