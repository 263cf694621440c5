"""The workers that test_run.py gives to the command."""

import os
import threading

from flyteplugins.batching import BatchFunction, EngineError, Worker


def shout(texts: list[str], suffix: str = "", times: int = 1) -> list[str]:
    if os.environ.get("HANG_AT") in texts:
        threading.Event().wait()
    if os.environ.get("DIE_AT") in texts:
        raise EngineError("the GPU is gone")
    if "bad" in texts:
        raise ValueError("no good")
    return [text.upper() * times + suffix for text in texts]


shouter = Worker(BatchFunction(shout), max_batch_size=10)
