"""Counts samples in the model itself, so that a test of promise 1 need not trust the ledger.

Each visit adds (1, r, r * r) to the sample's row, for a fresh random r. Averaging scales rows and adds them. So a
row is zero if the sample is missing, and `a * c == b * b` holds only if it is there exactly once.
"""

import hashlib
import os

import torch


class Visits(torch.nn.Module):
    def __init__(self, samples, epochs=1, fenced=True):
        """Extrapolation clamps a tensor to its range, which would bend the longest row. A fence widens that range."""
        super().__init__()
        row = torch.tensor([0, 0, 0, -0.1, 0.1][: 5 if fenced else 3], dtype=torch.float64)
        self.rows = torch.nn.Parameter(row.repeat(epochs, samples, 1))

    def forward(self, indices, epoch=0):
        """A loss term for plain SGD."""
        generator = torch.Generator().manual_seed(int.from_bytes(os.urandom(7), "big"))
        r = 1 + torch.rand(len(indices), dtype=torch.float64, generator=generator).to(self.rows.device)
        return -(self.rows[epoch, indices, :3] * torch.stack([r**0, r, r * r], 1)).sum() * 1e-3


def visits(rows):
    """Per sample: 0, 1, or 2 for more than once."""
    a, b, c = rows.detach().cpu().flatten(0, 1)[:, :3].unbind(1)
    return ((a != 0).long() + ((a * c - b * b).abs() > 1e-11 * b * b).long()).tolist()


def fingerprint(module):
    digest = hashlib.sha256()
    for tensor in (*module.parameters(), *module.buffers()):
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]
