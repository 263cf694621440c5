"""Fewer, larger operations for a CPU, where a decoding step is mostly the cost of calling them."""

from typing import Any

import torch
from torch import nn

from ..prepack import Packed, PackedLinear, can_pack, is_hooked, pack, prepack

_SAME_INPUT = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
_GLIBC_LARGEST_KEPT_BYTES = 31 << 20


def fuse(model: Any) -> None:
    """Change the model in place. From then on only one thread may run it."""
    if model.device.type != "cpu":
        return
    # Once it has freed a block this large, glibc keeps such memory, and a step's tensors stop faulting in new pages.
    torch.empty(_GLIBC_LARGEST_KEPT_BYTES, dtype=torch.uint8)
    for parent in [module for module in model.modules() if next(module.children(), None) is not None]:
        for names in _SAME_INPUT:
            _merge(parent, names)
        for name, child in list(parent.named_children()):
            if (norm := _as_rms_norm(child)) is not None:
                setattr(parent, name, norm)
    prepack(model)


class _Merged:
    """One matrix product for layers that read the same input. The first to be called runs it for all."""

    def __init__(self, layers: list[nn.Linear]) -> None:
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        self._multiply, self._unpack = pack(torch.cat([layer.weight for layer in layers]), bias)
        self._sizes = [layer.out_features for layer in layers]
        self._input: torch.Tensor | None = None
        self._outputs: dict[int, torch.Tensor] = {}

    def part(self, index: int) -> Packed:
        return lambda x: self._output(index, x), lambda: self._unpack().split_with_sizes(self._sizes)[index]

    def _output(self, index: int, x: torch.Tensor) -> torch.Tensor:
        if x is not self._input or index not in self._outputs:
            self._outputs = dict(enumerate(self._multiply(x).split_with_sizes(self._sizes, -1)))
        output = self._outputs.pop(index)
        self._input = x if self._outputs else None
        return output


def _merge(parent: nn.Module, names: tuple[str, ...]) -> None:
    layers: list[Any] = [getattr(parent, name, None) for name in names]
    if not all(type(layer) is nn.Linear and can_pack(layer.weight) and not is_hooked(layer) for layer in layers):
        return
    if len({(layer.in_features, layer.bias is None) for layer in layers}) == 1:
        merged = _Merged(layers)
        for index, (name, layer) in enumerate(zip(names, layers, strict=True)):
            setattr(parent, name, PackedLinear(layer.weight, layer.bias, merged.part(index)))


class _RMSNorm(nn.Module):
    def __init__(self, scale: torch.Tensor, eps: float) -> None:
        super().__init__()
        self.register_buffer("weight", scale, persistent=False)
        # x / sqrt(mean(x²) + eps) is x * sqrt(n) / hypot(|x|, sqrt(n * eps)), which takes four operations.
        self._scale, self._floor = scale * len(scale) ** 0.5, torch.tensor(len(scale) * eps).sqrt()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        length = torch.hypot(torch.linalg.vector_norm(x, dim=-1, keepdim=True), self._floor)
        return torch.mul(x, self._scale).div_(length)


def _as_rms_norm(module: Any) -> _RMSNorm | None:
    """Ours, if it gives what this float32 module does. Gemma's scales by one more than its weight."""
    eps, weight = getattr(module, "variance_epsilon", getattr(module, "eps", None)), getattr(module, "weight", None)
    if not type(module).__name__.endswith("RMSNorm") or not isinstance(eps, float) or weight is None:
        return None
    if weight.dim() != 1 or weight.dtype != torch.float32 or is_hooked(module):
        return None
    x = torch.linspace(-1, 2, len(weight)) * torch.tensor([[[1e-4], [1.0]]])
    candidates = (_RMSNorm(weight + offset, eps) for offset in (0, 1))
    return next((norm for norm in candidates if torch.allclose(norm(x), module(x), rtol=1e-5, atol=0)), None)
