"""The training data in words, for ranks and checkpoints to compare."""

from collections.abc import Sequence

import torch
from torch.utils.data import Subset, TensorDataset

from ..lightning.loaders import Loader, sized_len
from ..sync.signature import SUBSET, short_hash
from .sampler import sampler_of


def _of_dataset(dataset: object) -> str:
    text = f"{type(dataset).__name__} of {sized_len(dataset)} samples"
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    if isinstance(dataset, TensorDataset):
        text += " shaped " + ", ".join(str(list(tensor.shape[1:])) for tensor in dataset.tensors)
    return text


def describe(loaders: Sequence[Loader], accumulate: int) -> dict[str, str]:
    signature = {"accumulate_grad_batches": str(accumulate)}
    for number, loader in enumerate(loaders):
        which = f" of loader {number}" if len(loaders) > 1 else ""
        sizes = (getattr(each, "batch_size", None) for each in (loader, getattr(loader, "batch_sampler", None)))
        signature["batch size" + which] = str(next(filter(None, sizes), None))
        if (sampler := sampler_of(loader)) is not None:
            signature["dataset" + which] = _of_dataset(loader.dataset)
            signature["samples per epoch" + which] = str(sampler.samples)
            if isinstance(loader.dataset, Subset):
                indices = torch.as_tensor(loader.dataset.indices).numpy()
                signature[SUBSET + which] = "indices with hash " + short_hash(indices.tobytes())
    return signature
