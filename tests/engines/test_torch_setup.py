import pytest
import torch

from flyteplugins.batching.engines import torch_setup


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, None),
        ({"cpu.max": "max 100000"}, None),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_the_cpu_quota_is_read_from_either_version_of_control_groups(files, expected, tmp_path):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert torch_setup.cpu_quota(tmp_path) == expected


def test_torch_keeps_to_the_quota_unless_the_user_stated_its_threads(monkeypatch):
    before = torch.get_num_threads()
    monkeypatch.setattr(torch_setup, "cpu_quota", lambda: 1)
    torch.set_num_threads(3)
    try:
        monkeypatch.setenv("OMP_NUM_THREADS", "3")
        torch_setup.respect_cpu_quota()
        assert torch.get_num_threads() == 3
        monkeypatch.delenv("OMP_NUM_THREADS")
        torch_setup.respect_cpu_quota()
        assert torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(before)


def test_a_containers_memory_limit_counts_before_the_machines(tmp_path):
    (tmp_path / "memory.max").write_text("4096\n")
    assert torch_setup.host_memory(tmp_path) == 4096
    (tmp_path / "memory.max").write_text("max\n")
    assert torch_setup.host_memory(tmp_path) > 1e8
