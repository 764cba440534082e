"""Keeps a script that is run again from drawing the random numbers that it drew at its first start."""

import random

import numpy as np
import torch


def move_on(step: int) -> None:
    """Seed the global generators anew, from their state and this step. Ranks that were seeded alike stay alike."""
    random.seed(f"{random.getrandbits(64)} {step}")
    np.random.seed([np.random.randint(2**31), step % 2**32])
    drawn = int(torch.randint(2**62, (), device="cpu"))
    torch.manual_seed(random.Random(f"{drawn} {step}").getrandbits(63))
