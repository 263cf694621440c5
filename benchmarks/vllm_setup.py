"""Runs vLLM on loopback, and its CPU build without compiling, for the benchmarks and the tests."""

import os

_ANYWHERE = {
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "WARNING",
}
_ON_A_CPU = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TORCHDYNAMO_DISABLE": "1"}


def vllm_environment(*, gpu=False):
    """Variables to set before vllm is imported."""
    return _ANYWHERE if gpu else _ANYWHERE | _ON_A_CPU


def set_vllm_environment(*, gpu=False):
    os.environ.update(vllm_environment(gpu=gpu))
