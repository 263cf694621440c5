"""`run_file`: against `Worker.map` on the same rows, with a function that does nothing, and its memory."""

import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.table import figure, heading, ratio
from flyteplugins.batching import BatchFunction, Worker, run_file

WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog,", "and", "then", "runs", "far", "away", "into", "green", "hills"]
FORMATS = "jsonl", "csv", "parquet"


def texts(count):
    """About 100 characters each."""
    rng = random.Random(0)
    some = [" ".join(rng.choices(WORDS, k=20)) for _ in range(1000)]
    return [f"{index} {some[index % 1000]}" for index in range(count)]


def write(path, rows):
    table = pa.table({"id": range(len(rows)), "text": rows})
    if path.suffix == ".jsonl":
        path.write_text("".join(f'{{"id": {index}, "text": "{text}"}}\n' for index, text in enumerate(rows)))
    else:
        (pyarrow.csv.write_csv if path.suffix == ".csv" else pyarrow.parquet.write_table)(table, path)
    return path


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def file_seconds(worker, source):
    """The whole job: checking the input, running, saving and writing the output."""
    with tempfile.TemporaryDirectory() as folder:
        return seconds(lambda: run_file(worker, source, Path(folder, "out" + source.suffix), column="text"))


def nothing(batch):
    return batch


def like_a_gpu(batch):
    """A fixed time for each call, with the GIL free: 2,000 rows a second in full batches."""
    time.sleep(0.128)
    return batch


def slow_first_row(text):
    if text.startswith("0 "):
        time.sleep(8)
    return text


def against_map(folder):
    heading("run_file against Worker.map: 20,000 JSONL rows, an engine that takes 2,000 a second")
    rows = texts(20_000)
    source = write(folder / "paced.jsonl", rows)
    engines = {
        "even rows": BatchFunction(like_a_gpu),
        "the first row takes 8 s": BatchFunction(like_a_gpu, finish=slow_first_row),
    }
    for label, engine in engines.items():
        with Worker(engine) as worker:
            ratio(label, seconds(lambda: worker.map_sync(rows)) / file_seconds(worker, source), at_least=0.95)


def speed(folder):
    heading("run_file with a function that does nothing: 100,000 rows, the same format in and out")
    rows = texts(100_000)
    with Worker(BatchFunction(nothing)) as worker:
        for kind in FORMATS:
            per_s = len(rows) / file_seconds(worker, write(folder / f"small.{kind}", rows))
            figure(kind, per_s, f"rows/s (target: at least 20,000, {'met' if per_s >= 20_000 else 'MISSED'})")


def peak_mb(source):
    file_seconds(Worker(BatchFunction(nothing)), source)
    status = Path("/proc/self/status")
    if not status.exists():
        return psutil.Process().memory_info().rss / 1e6
    # Unlike ru_maxrss, this does not start at the parent's size.
    return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def memory(folder):
    heading("run_file's peak memory, each in a new process")
    rows = texts(1_000_000)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for kind in FORMATS:
            sources = [write(folder / f"{count}.{kind}", rows[:count]) for count in (100_000, 1_000_000)]
            small, large = pool.map(peak_mb, sources)
            figure(f"{kind}, 100,000 rows", small, "MB")
            ratio(f"{kind}, 1,000,000 rows against that", large / small, at_most=1.2)


def main():
    with tempfile.TemporaryDirectory() as folder:
        for part in against_map, speed, memory:
            part(Path(folder))


if __name__ == "__main__":
    main()
