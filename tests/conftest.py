import gc
import os

import pytest

os.environ.update(
    DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1", VLLM_NO_USAGE_STATS="1", FLYTE_SECRETS_DISABLED="true"
)


def pytest_collection_finish():
    gc.freeze()  # closing a worker collects garbage, which is slow with torch's and the SDKs' objects in view


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
