"""Padded batches through a torch model, with tokenizing on another thread."""

import contextlib
import logging
import queue
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...core.entries import Entry, Prepared
from ...errors import RecordError
from ..base import BatchRunner
from ..functions import UserFunction
from ..prepack import prepack
from ..torch_setup import choose_device, choose_dtype, release_memory, running_on
from .engine import Encoder
from .limits import Vocabulary
from .tokens import Text, TextTokenizer, Tokens

logger = logging.getLogger(__name__)


class EncoderRunner(BatchRunner):
    """`tokenizers` has one for each prompt name, and one for `None`. `transformer` is for a model that wraps one."""

    padded = True

    def __init__(self, model: Any, tokenizers: Mapping[str | None, TextTokenizer], transformer: Any = None) -> None:
        transformer = model if transformer is None else transformer
        weight = next(model.parameters())
        self._device = weight.device
        self._model: torch.nn.Module = model.eval()
        self._tokenizers = tokenizers
        self._vocabulary = Vocabulary(transformer)
        self._pad_id = getattr(transformer.config, "pad_token_id", None) or 0  # some models find a text's end by it
        self._streams: queue.SimpleQueue[torch.cuda.Stream] = queue.SimpleQueue()
        if self._device.type == "cuda":
            self._use_two_lanes()
        prepack(model)
        self._pads = self._ignores_padding(tolerance=1e-4 if weight.element_size() >= 4 else 0.1)
        if not self._pads:
            logger.warning("%s can't take padded batches, so its records run one at a time", type(model).__name__)

    @abstractmethod
    def read(self, record: Any) -> Text:
        """The record as text, or a `RecordError`."""

    @abstractmethod
    def forward(self, inputs: dict[str, torch.Tensor], prompt_name: str | None) -> torch.Tensor:
        """One row of numbers for each row of the inputs."""

    @abstractmethod
    def results(self, rows: NDArray[np.float32]) -> list[Any]:
        """What the callers get."""

    def prepare(self, entries: list[Entry]) -> list[Prepared | Exception]:
        prepared: dict[Entry, Prepared | Exception] = {}
        texts: dict[TextTokenizer, dict[Entry, Text]] = defaultdict(dict)
        for entry in entries:
            try:
                text = self.read(entry.record)
                texts[self._tokenizer(entry.options.get("prompt_name"))][entry] = text
            except RecordError as error:
                prepared[entry] = error
        for tokenizer, group in texts.items():
            for entry, tokens in zip(group, tokenizer(list(group.values())), strict=True):
                prepared[entry] = self._accept(tokens, entry.options.get("truncate", True))
        return [prepared[entry] for entry in entries]

    def run(self, entries: list[Entry]) -> list[Any]:
        batch, prompt_name = [entry.record for entry in entries], entries[0].options.get("prompt_name")
        if self._pads:
            return self.results(self._encode(batch, prompt_name))
        return self.results(np.concatenate([self._encode([tokens], prompt_name) for tokens in batch]))

    def close(self) -> None:
        self._model = torch.nn.Module()
        release_memory(self._device)

    def _tokenizer(self, prompt_name: str | None) -> TextTokenizer:
        if prompt_name not in self._tokenizers:
            known = ", ".join(repr(name) for name in self._tokenizers if name is not None) or "none"
            raise RecordError(f"the model has no prompt named {prompt_name!r}; it has {known}")
        return self._tokenizers[prompt_name]

    def _accept(self, tokens: Tokens, truncate: bool) -> Prepared | RecordError:
        length = len(tokens.ids)
        if not length:
            return RecordError("the text is empty: this model's tokenizer makes no token of it")
        if tokens.truncated and not truncate:
            size = f"{tokens.uncut:,}" if tokens.uncut else f"at least {length:,}"
            return RecordError(f"text has {size} tokens; the model takes {length:,}. truncate=True would cut it")
        return self._vocabulary.refusal(tokens) or Prepared(tokens, length, tokens.truncated)

    def _encode(self, batch: Sequence[Tokens], prompt_name: str | None) -> NDArray[np.float32]:
        with running_on(self._device), self._lane():
            inputs = {name: torch.from_numpy(array).to(self._device) for name, array in self._pad(batch).items()}
            return self.forward(inputs, prompt_name).float().cpu().numpy()

    def _pad(self, batch: Sequence[Tokens]) -> dict[str, NDArray[np.int64]]:
        """Always on the right, so that each token has the position that it would have alone."""
        lengths = np.array([len(tokens.ids) for tokens in batch])
        real = np.arange(lengths.max()) < lengths[:, None]
        inputs = {"input_ids": np.full(real.shape, self._pad_id, np.int64), "attention_mask": real.astype(np.int64)}
        inputs["input_ids"][real] = np.concatenate([tokens.ids for tokens in batch])
        if types := [tokens.types for tokens in batch if tokens.types is not None]:
            inputs["token_type_ids"] = np.zeros(real.shape, np.int64)
            inputs["token_type_ids"][real] = np.concatenate(types)
        return inputs

    def _ignores_padding(self, tolerance: float) -> bool:
        """Some models have no mask, read the last position, or refuse batches for want of a padding token."""
        short, long = self._tokenizers[None](["one two", "one two three " * 8])
        alone = self._encode([short], None)[0]
        try:
            padded = self._encode([short, long], None)[0]
        except ValueError:
            return False
        return bool(np.linalg.norm(padded - alone) <= tolerance * max(1, float(np.linalg.norm(alone))))

    def _use_two_lanes(self) -> None:
        """One batch is padded and launched while another runs. On one stream, each would wait for the other's work."""
        torch.backends.cuda.enable_cudnn_sdp(False)  # it compiles a plan for every new shape
        torch.cuda.synchronize(self._device)
        self.lanes = 2
        for _ in range(self.lanes):
            self._streams.put(torch.cuda.Stream(self._device))

    @contextlib.contextmanager
    def _lane(self) -> Iterator[None]:
        if self._device.type != "cuda":
            yield
            return
        stream = self._streams.get()
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            self._streams.put(stream)


def from_function(engine: Encoder, function: UserFunction) -> tuple[Any, Any]:
    """A user's own model and tokenizer. The model keeps its dtype, unless the engine states one."""
    loaded = function.fn()
    if not (isinstance(loaded, tuple | list) and len(loaded) == 2 and isinstance(loaded[0], torch.nn.Module)):
        raise TypeError(f"the model's function must return (model, tokenizer), not a {type(loaded).__name__}")
    model, tokenizer = loaded
    device = choose_device(engine.device)
    if engine.dtype is not None:
        model.to(choose_dtype(engine.dtype, device))
    return model.to(device), tokenizer
