import re

from tests.examples.running import flyte_run


def check_quickstart(printed):
    assert re.search(r"capital of France\?\n.*Paris", printed)
    assert re.search(r"capital of Japan\?\n.*Tokyo", printed)
    assert float(re.search(r"([\d.]+) tasks to a step", printed)[1]) > 2
    assert printed.count("Loading weights:   0%|          | 0/") == 1


def test_concurrent_tasks_share_one_load_and_its_steps(tmp_path):
    check_quickstart(flyte_run("quickstart.py", "main", cwd=tmp_path))
