"""One task for each image, and one ResNet that sees them in batches. Needs the torch extra and pillow.

flyte run --local examples/classify_images.py main --photos path/to/a/folder
"""

from __future__ import annotations

import asyncio
import functools
from pathlib import PurePath
from typing import TYPE_CHECKING

import flyte.errors
from flyte.io import Dir, File

from flyteplugins.batching import Classification, RecordError, batched_task, worker_environment

if TYPE_CHECKING:  # only the pod that runs the model needs torch
    from torch import Tensor
    from transformers import PreTrainedModel

MODEL = "microsoft/resnet-50"
env = worker_environment("images", packages=["torch", "transformers", "pillow"])


def load_resnet() -> PreTrainedModel:
    import torch
    from transformers import AutoModelForImageClassification

    image_processor()
    return AutoModelForImageClassification.from_pretrained(MODEL).to("cuda" if torch.cuda.is_available() else "cpu")


@functools.cache
def image_processor():
    from transformers import ConvNextImageProcessorPil  # the one that this ResNet names, without torchvision

    return ConvNextImageProcessorPil.from_pretrained(MODEL)


def read_image(file: File) -> Tensor:
    """Downloads and decodes one image, while earlier batches run."""
    from PIL import Image, UnidentifiedImageError

    with file.open_sync("rb") as stream:
        try:
            image = Image.open(stream).convert("RGB")
        except UnidentifiedImageError:
            raise RecordError("not an image") from None  # fails this task alone, and Flyte does not retry it
    return image_processor()(image, return_tensors="pt").pixel_values[0]


@batched_task(env, load=load_resnet, prepare=read_image, max_batch_size=64, retries=2)
def classify(image: list[Tensor], top: int = 3, *, model: PreTrainedModel) -> list[Classification]:
    """The task is `classify(image: File, top: int = 3) -> Classification`."""
    import torch

    with torch.inference_mode():
        best = model(torch.stack(image).to(model.device)).logits.softmax(-1).topk(top)
    results = []
    for scores, classes in zip(best.values.tolist(), best.indices.tolist(), strict=True):
        labels = [model.config.id2label[each] for each in classes]
        results.append(Classification(labels[0], scores[0], dict(zip(labels, scores, strict=True))))
    return results


@env.task
async def main(photos: Dir) -> dict[str, str]:
    files = [file async for file in photos.walk()]
    results = await asyncio.gather(*(classify(file) for file in files), return_exceptions=True)

    labels = {}
    for file, result in zip(files, results, strict=True):
        name = PurePath(file.path).name
        if isinstance(result, flyte.errors.RuntimeUserError) and result.code == "RecordError":
            print(f"{name}: skipped ({result})")
        elif isinstance(result, BaseException):
            raise result
        else:
            print(f"{name}: {result.label} ({result.score:.0%})")
            labels[name] = result.label
    print(f"{len(labels)} images in {classify.worker.stats.total_batches} batches")
    return labels
