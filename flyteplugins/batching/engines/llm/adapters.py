"""Finding the folder of a LoRA adapter."""

import json
import os
from pathlib import Path

from ...errors import RecordError

_CONFIG = "adapter_config.json"


def adapter_folder(adapter: str) -> Path:
    """The folder of a peft LoRA, downloaded first if `adapter` is a hub name. Blocks.

    A wrong name is a `RecordError`. A hub that can't be reached raises its own error, since trying again can help.
    """
    folder = Path(os.path.expanduser(adapter))  # pathlib's own methods raise for some wrong names
    if not os.path.isdir(folder):
        folder = _download(adapter)
    try:
        kind = json.loads((folder / _CONFIG).read_text())["peft_type"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RecordError(f"adapter {adapter!r} has no readable {_CONFIG}; save it with peft") from error
    if kind != "LORA":
        raise RecordError(f"adapter {adapter!r} is of type {kind}; only LoRA is supported")
    if not any(folder.glob("adapter_model.*")):
        raise RecordError(f"adapter {adapter!r} has no adapter_model.safetensors; save it with peft")
    return folder.resolve()


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError

    try:
        return Path(snapshot_download(name, allow_patterns=[_CONFIG, "adapter_model.safetensors"]))
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise RecordError(f"adapter {name!r} is neither a folder nor a model on the hub that you can read") from error
