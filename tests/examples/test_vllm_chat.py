import pytest

from benchmarks.vllm_setup import vllm_environment
from tests.examples.running import flyte_run


@pytest.mark.vllm
def test_vllm_answers_the_tasks_of_a_local_run_in_order(tmp_path):
    printed = flyte_run("vllm_chat.py", "main", cwd=tmp_path, env=vllm_environment())
    assert printed.index("Paris") < printed.index("Rome") < printed.index("Tokyo") < printed.index("Cairo")
