"""Lets torch's SyncBatchNorm run on the CPU, for rows of features. Only its five CUDA kernels are stood in for."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_flodl.plugin.strategy import StrategyBase


def batch_norm_stats(rows, eps):
    return rows.mean(0), (rows.var(0, correction=0) + eps).rsqrt()


def batch_norm_gather_stats_with_counts(rows, means, invstds, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    mean = counts @ means / total
    variance = counts @ (invstds**-2 - eps + (means - mean) ** 2) / total
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(rows, weight, bias, mean, invstd, eps):
    return (rows - mean) * invstd * weight + bias


def batch_norm_backward_reduce(gradient, rows, mean, invstd, *_):
    plain = gradient.sum(0)
    centered = (gradient * (rows - mean)).sum(0)
    return plain, centered, centered * invstd, plain.clone()


def batch_norm_backward_elemt(gradient, rows, mean, invstd, weight, plain, centered, counts):
    total = counts.sum()
    return (gradient - plain / total - (rows - mean) * invstd**2 * centered / total) * invstd * weight


@contextmanager
def on_the_cpu():
    with ExitStack() as stack:
        for name, kernel in globals().items():
            if name.startswith("batch_norm_"):
                stack.enter_context(patch.object(torch, name, kernel))
        # Each of these three would refuse the CPU.
        stack.enter_context(patch.object(torch._C, "_get_privateuse1_backend_name", lambda: "cpu"))
        stack.enter_context(patch.object(DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *_: None))
        convert = lambda self: self.flavor.sync_layers(self, batch_norm=True)  # noqa: E731
        stack.enter_context(patch.object(StrategyBase, "_choose_batch_norm", convert))
        yield
