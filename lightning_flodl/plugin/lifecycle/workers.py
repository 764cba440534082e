"""Gives spawned and forked ranks tensors of their own, and a way to tell the script why they have ended."""

import multiprocessing
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException
from torchmetrics import Metric

from ...core.cohort import exit_codes
from ...core.errors import RunAborted


def unshare(owners: Iterable[object]) -> None:
    """Give this process its own copy of each shared CPU tensor in the modules that these objects are or hold.

    Sending a CPU tensor to a process puts it in shared memory, where all ranks would write to one copy.
    """
    held = (each for owner in owners for each in (owner, *getattr(owner, "__dict__", {}).values()))
    copies: dict[int, torch.UntypedStorage] = {}
    shared = {}
    for module in (module for each in held if isinstance(each, nn.Module) for module in each.modules()):
        states = module.metric_state.values() if isinstance(module, Metric) else ()
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False), *states):
            dense = isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor) and tensor.layout is torch.strided
            if dense and tensor.is_cpu and tensor.is_shared():
                shared[tensor] = tensor.untyped_storage()
    for tensor, storage in shared.items():  # Storage by storage, so that views of one tensor stay so.
        if storage.data_ptr() not in copies:
            copies[storage.data_ptr()] = storage.clone()
        place = (tensor.storage_offset(), tensor.shape, tensor.stride())
        tensor.data = tensor.data.set_(copies[storage.data_ptr()], *place)


class Outcomes:
    """Carries the reason for an abort, and its checkpoint, from spawned or forked ranks to the script's own process.

    Those are fields of RunAborted, and torch hands the script only the text of a worker's exception.
    """

    def __init__(self) -> None:
        self._reader, self._writer = multiprocessing.Pipe(duplex=False)

    def tell(self, slot: int, reason: str, checkpoint: str | None) -> None:
        self._writer.send((slot, reason, checkpoint))

    def aborted(self, error: ProcessRaisedException | ProcessExitedException) -> RunAborted:
        """The error to raise, with the reason of the worker that ended first: torch ends the others with SIGTERM."""
        text = str(error).strip()
        reason = "exception"
        checkpoint = None
        while self._reader.poll():
            slot, told, path = self._reader.recv()
            reason = told if slot == error.error_index else reason
            checkpoint = checkpoint or path
        if reason in exit_codes.ASKED:  # The worker has said so, and has exited.
            text = f"The run was stopped ({reason})."
        if checkpoint and checkpoint not in text:
            text += f"\nThe last committed model is in {checkpoint}. Pass it as ckpt_path to resume."
        return exit_codes.error_for(text, reason, checkpoint)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
