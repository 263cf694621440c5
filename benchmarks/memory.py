"""The quickstart's peak memory on a CPU, through its real command."""

import os
import resource
import subprocess
import sys
from pathlib import Path

from .table import figure, heading, peak_memory_mb, ratio

LIMIT_MB = 3_000


def main():
    heading("Peak memory of `flyte run --local examples/quickstart.py main`")
    subprocess.run(
        [Path(sys.executable).with_name("flyte"), "run", "--local", "examples/quickstart.py", "main"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
        capture_output=True,
        check=True,
    )
    peak_mb = peak_memory_mb(resource.RUSAGE_CHILDREN)
    figure("resident, at its peak", peak_mb, "MB")
    ratio(f"against the limit of {LIMIT_MB:,} MB", peak_mb / LIMIT_MB, at_most=1)


if __name__ == "__main__":
    main()
