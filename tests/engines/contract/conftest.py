"""Every test here runs against both LLM engines, built with the same arguments."""

import pytest

from benchmarks.vllm_setup import set_vllm_environment
from flyteplugins.batching import VLLM, TorchLLM, Worker
from tests.engines.contract import models


@pytest.fixture(scope="session", params=[TorchLLM, pytest.param(VLLM, marks=pytest.mark.vllm)])
def llm(request, tmp_path_factory):
    if request.param is VLLM:
        set_vllm_environment()
    folder = models.save(tmp_path_factory.mktemp("model"))
    engine = request.param(folder, dtype="float32", max_model_len=512, defaults={"max_tokens": 12})
    with Worker(engine, max_batch_size=models.SLOTS, target_batch_tokens=256) as worker:
        yield worker
