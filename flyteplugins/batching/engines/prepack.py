"""Linear layers whose weights oneDNN has laid out once, which on a CPU is much faster than doing so in every call."""

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

# oneDNN picks the layout for this many rows. Any other number works too.
_TYPICAL_ROWS = 64


class PackedLinear(nn.Linear):
    """For inference only. It is an `nn.Linear` so that peft can wrap it."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), _TYPICAL_ROWS)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach().clone(), False))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")
        return out

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        """A plain copy, for the few models that read their layers' weights."""
        dense: torch.Tensor = self.packed.to_dense()
        return dense


def can_prepack(weight: torch.Tensor) -> bool:
    """Whether this build of torch packs such a weight."""
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    bfloat16 = weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return weight.dtype == torch.float32 or bool(bfloat16)


def prepack(model: nn.Module) -> None:
    """Replace the model's plain linear layers with packed ones where possible. It can't be moved afterwards."""
    for parent in [module for module in model.modules() if next(module.children(), None) is not None]:
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear and can_prepack(child.weight):
                setattr(parent, name, PackedLinear(child.weight, child.bias))
            elif type(child) is Conv1D and can_prepack(child.weight):  # GPT-2's linear layer
                setattr(parent, name, PackedLinear(child.weight.T, child.bias))
