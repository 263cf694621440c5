"""LoRA adapters, loaded so that a bad one can't kill vLLM."""

import asyncio
import functools
import itertools
import re
import shutil
import tempfile
import weakref
from pathlib import Path

from async_lru import alru_cache
from safetensors import safe_open
from vllm.lora.request import LoRARequest

from ...errors import RecordError
from ..llm.adapters import adapter_folder
from .arguments import ADAPTERS_KEPT
from .client import Client

_READS_HIDDEN_STATE = re.compile(r"\.(q_proj|qkv_proj|gate_proj|up_proj|gate_up_proj|c_attn)\.lora_A")
_numbers = itertools.count(1)  # vLLM serves the old adapter under a number that is used again


class Adapter:
    """A private copy of an adapter's files, which lasts as long as anything refers to it.

    vLLM reads the files again whenever it has evicted the adapter, and dies if they are gone.
    """

    def __init__(self, folder: Path) -> None:
        self._copy = tempfile.mkdtemp(prefix="batching-adapter-")
        weakref.finalize(self, shutil.rmtree, self._copy, ignore_errors=True)
        for file in folder.glob("adapter_*.*"):
            shutil.copy(file, self._copy)
        number = next(_numbers)
        self.request = LoRARequest(f"{folder.name}-{number}", number, self._copy)

    def check_width(self, hidden_size: int) -> None:
        """vLLM pads an adapter that was made for a narrower model, and answers nonsense."""
        for file in Path(self._copy).glob("*.safetensors"):
            with safe_open(file, "numpy") as tensors:
                names = filter(_READS_HIDDEN_STATE.search, tensors.keys())
                widths = {tensors.get_slice(name).get_shape()[-1] for name in names}
            if widths and hidden_size not in widths:
                raise ValueError(f"it was made for a model of width {max(widths):,}, not {hidden_size:,}")


class Adapters:
    """`find` runs on the tokenizing thread, so that a download does not hold up the loop. `load` runs on the loop."""

    def __init__(self) -> None:
        self.find = functools.lru_cache(maxsize=ADAPTERS_KEPT)(adapter_folder)
        self.load = alru_cache(maxsize=ADAPTERS_KEPT)(_load)


async def _load(client: Client, folder: Path) -> Adapter:
    try:
        adapter = await asyncio.to_thread(Adapter, folder)
        adapter.check_width(client.llm.model_config.get_hidden_size())
        await client.llm.add_lora(adapter.request)  # here a failure is an exception; in a step it is fatal
    except Exception as error:
        raise RecordError(f"vLLM can't load the adapter in {folder}: {error}") from error
    return adapter
