"""Counts samples in the model itself, so that a test of promise 1 need not trust the ledger.

Each visit adds (1, r, r * r) to the sample's row, for a fresh random r. Averaging scales rows and adds them. So a
row is zero if the sample is missing, and `a * c == b * b` holds only if it is there exactly once.
"""

import hashlib
import os

import torch


class Visits(torch.nn.Module):
    def __init__(self, samples, epochs=1):
        super().__init__()
        self.rows = torch.nn.Parameter(torch.zeros(epochs, samples, 3, dtype=torch.float64))

    def forward(self, indices, epoch=0):
        """A loss term for plain SGD."""
        generator = torch.Generator().manual_seed(int.from_bytes(os.urandom(7), "big"))
        r = 1 + torch.rand(len(indices), dtype=torch.float64, generator=generator).to(self.rows.device)
        return -(self.rows[epoch, indices] * torch.stack([r**0, r, r * r], 1)).sum() * 1e-3


def visits(rows):
    """Per sample: 0, 1, or 2 for more than once."""
    a, b, c = rows.detach().cpu().flatten(0, 1).unbind(1)
    return ((a != 0).long() + ((a * c - b * b).abs() > 1e-11 * b * b).long()).tolist()


def fingerprint(module):
    digest = hashlib.sha256()
    for tensor in (*module.parameters(), *module.buffers()):
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]
