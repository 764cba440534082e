"""Tells a Trainer that asks for one device, and chooses the device on which it runs outside the cohort."""

import re
from collections.abc import Sized

import torch

from ...engine.lifecycle.session import Session


def is_one(devices: object) -> bool:
    """Whether a Trainer's `devices` ask for exactly one. "auto" and -1 ask for all that there are."""
    if isinstance(devices, str):
        return devices.strip() == "1" or re.fullmatch(r" *[0-9]+ *, *", devices) is not None
    return len(devices) == 1 if isinstance(devices, Sized) else devices == 1


def for_lone_trainer(chosen: torch.device, session: Session) -> torch.device:
    """A Trainer that runs on its own in each rank's process takes that rank's GPU, unless it names another."""
    own = session.device
    if own is None or chosen != torch.device("cuda", 0):
        return chosen
    return own
