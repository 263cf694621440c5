"""Taking Python out of a GPU's step, where the model allows it: compiled layers, replayed as CUDA graphs."""

import logging
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers.modeling_layers import GradientCheckpointingLayer

from .check import Reference
from .decoder import KernelDecoder
from .models import twin

logger = logging.getLogger("flyteplugins.batching")

# The usual ways in which a model makes the host wait for a tensor's values.
_HOST_READS = {"item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__"}


def accelerate(decoder: KernelDecoder, reference: Reference) -> None:
    """Give the decoder the fastest graphs that pass the check."""
    if read := host_read(decoder.model):  # not left to a capture, whose failure torch does not fully undo
        logger.warning("TorchLLM runs without CUDA graphs: the model waits for a tensor's values, in %s", read)
        return
    for name, build in ("compiled layers", compiled), ("CUDA graphs", lambda model: model):
        began = time.monotonic()
        try:
            decoder.graphs = capture(decoder, build(decoder.model))
            reference.check(decoder)
        except Exception as error:
            decoder.graphs = {}
            logger.warning("TorchLLM runs without %s: %s", name, str(error).strip().partition("\n")[0])
        else:
            logger.info("TorchLLM set up %s in %.0f s", name, time.monotonic() - began)
            return


def host_read(model: Any) -> str | None:
    """The first call in a forward pass that needs the device's values on the host, which no graph can hold."""
    device, reads = model.device, []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if getattr(func, "__name__", None) in _HOST_READS and args and args[0].device == device:
                reads.append(func.__name__)
            return func(*args, **kwargs or {})

    ids = torch.arange(2, device=device)[None]
    with Watch():
        model(input_ids=ids, position_ids=ids, use_cache=False, paged_attention=lambda q, *_: torch.zeros_like(q))
    return next(iter(reads), None)


def compiled(model: Any) -> Any:
    """A twin whose layers fuse their small operations. All layers share the code, so it is compiled once."""
    fused = twin(model)
    for module in fused.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.compile(dynamic=True)
    return fused


def graph_sizes(max_tokens: int) -> list[int]:
    sizes = [2, 8, 16, 32, *range(64, 1024, 64), *range(1024, 2048, 128), *range(2048, max_tokens, 512)]
    return [size for size in sizes if size < max_tokens] + [max_tokens]


def capture(decoder: KernelDecoder, model: Any) -> dict[int, Callable[[], torch.Tensor]]:
    decoder.step.clear()
    logits = torch.empty_like(decoder.forward(model, decoder.limits.tokens))  # one for all graphs: it is large
    pool = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream()  # torch's own for captures belongs to the first GPU that used it

    def capture_one(size: int) -> Callable[[], torch.Tensor]:
        decoder.forward(model, size)  # compiling and tuning can't happen during a capture
        graph = torch.cuda.CUDAGraph()
        # A failed capture leaves its own stream current, and "thread_local" lets other workers use the GPU meanwhile.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"),
        ):
            logits[:size] = decoder.forward(model, size)

        def replay(_owner_of_its_buffers: Any = model) -> torch.Tensor:
            graph.replay()
            return logits

        return replay

    # The largest goes first, so that the others fit in the memory that it took.
    graphs = {size: capture_one(size) for size in reversed(graph_sizes(decoder.limits.tokens))}
    return dict(reversed(graphs.items()))
