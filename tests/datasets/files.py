"""Workers and files for the tests of whole datasets."""

import json

from flyteplugins.batching import BatchFunction, Worker, run_file


def shout(texts: list[str], suffix: str = "", times: int = 1) -> list[str]:
    if "bad" in texts:
        raise ValueError("no good")
    return [text.upper() * times + suffix for text in texts]


shouter = Worker(BatchFunction(shout))


def never(batch, *, model):
    return batch


def _refuse_to_load():
    raise AssertionError("the model was loaded")


unloadable = Worker(BatchFunction(never, load=_refuse_to_load))


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_texts(path, texts):
    return write_jsonl(path, ({"text": text} for text in texts))


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def outputs(path):
    return [row["output"] for row in read_jsonl(path)]


def run_bytes(folder, name, content, worker=shouter, **arguments):
    """The output's rows for a file with this content."""
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    if "template" not in arguments:
        arguments.setdefault("column", "text")
    run_file(worker, folder / name, folder / "out.jsonl", **arguments)
    return read_jsonl(folder / "out.jsonl")
