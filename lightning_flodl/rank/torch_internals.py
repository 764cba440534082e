"""Gathers every use of torch's private names, but for the DataLoader's, in one place."""

import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, BinaryIO, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]

BackendOptions = torch._C._distributed_c10d._DistributedBackendOptions
BatchNorm = nn.modules.batchnorm._BatchNorm
subtract_all = torch._foreach_sub_
load_storage = torch.storage._load_from_bytes
# A module's parameters, buffers or children, by name.
Table = dict[str, Any]
PIECE_BYTES = 2**25
# Replaces an attribute of a class or a module for a while.
Patch = Callable[[object, str, object], None]


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets[0].is_cpu != sources[0].is_cpu:
        copy_across(targets, sources)
        torch.cuda.current_stream((sources if targets[0].is_cpu else targets)[0].device).synchronize()
    elif targets[0].is_cpu:  # There is no fused kernel to lose here, and a tensor may be its own target.
        for target, source in zip(targets, sources, strict=True):
            if target.data_ptr() != source.data_ptr():
                target.copy_(source)
    else:
        torch._foreach_copy_(list(targets), list(sources))


def copy_across(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy between a device and its host.

    torch converts a dtype or a memory order on the device, so a large copy that needs that goes piece by piece.
    """
    for target, source in zip(targets, sources, strict=True):
        plain = target.dtype == source.dtype and target.is_contiguous() and source.is_contiguous()
        if plain or (pieces := -(-max(target.nbytes, source.nbytes) // PIECE_BYTES)) < 2:
            target.copy_(source, non_blocking=True)
            continue
        longest = 0 if len(target) >= pieces else max(range(target.ndim), key=target.size)
        for part, values in zip(target.chunk(pieces, longest), source.chunk(pieces, longest), strict=True):
            part.copy_(values, non_blocking=True)


def clamp_all(tensors: list[Tensor], lows: list[float], highs: list[float]) -> None:
    torch._foreach_clamp_min_(tensors, lows)
    torch._foreach_clamp_max_(tensors, highs)


def has_hooks(tensor: Tensor) -> bool:
    """Whether `register_hook` has given the tensor a hook, which may change its gradient."""
    return bool(tensor._backward_hooks)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer has a hook that runs after its step."""
    return bool(optimizer._optimizer_step_post_hooks)


def marks_of(tensor: Tensor) -> tuple[int, int, int]:
    """These change when a tensor is replaced or written to, unless that goes through `.data`."""
    return id(tensor), tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def pin(tensor: Tensor) -> int:
    """Register host memory with CUDA. Returns its error code, 0 for success."""
    error = int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
    if error:
        # CUDA keeps the error for the next kernel launch to report, so let a launch of no consequence take it.
        with suppress(RuntimeError):
            torch.zeros(1, device="cuda").add_(1)
    return error


def unpin(tensor: Tensor, device: torch.device) -> None:
    with suppress(RuntimeError):  # The device may be what failed.
        torch.cuda.synchronize(device)
        torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr())


def has_aliases(tensor: Tensor) -> bool:
    """Whether another tensor shares its storage. The tensor and the storage object made here are two users."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2


def finished_work(result: list[Tensor]) -> dist.Work:
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result(result)
    return cast(dist.Work, _create_work_from_future(future))


def resize_groups(kind: type[dist.ProcessGroup]) -> None:
    """Tell torch the present size of every group of this kind."""
    ranks = dist.distributed_c10d._world.pg_group_ranks
    for group in [group for group in ranks if isinstance(group, kind)]:
        ranks[group] = {rank: rank for rank in range(group.size())}


def hide_default_group(is_hidden: Callable[[], bool], patch: Patch) -> None:
    """While `is_hidden`, torch.distributed looks as it does before `init_process_group`."""
    world = dist.distributed_c10d._World
    stock = vars(world)["default_pg"]
    patch(world, "default_pg", stock.getter(lambda self: None if is_hidden() else stock.fget(self)))


def unpickle_objects_with(unpickler: Callable[[BinaryIO], pickle.Unpickler], patch: Patch) -> None:
    """Have `all_gather_object` and its like use this unpickler."""
    patch(dist.distributed_c10d, "_unpickler", unpickler)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def gloo_group(store: dist.Store, rank: int, size: int, timeout: timedelta, address: str | None) -> dist.ProcessGroup:
    gloo = dist.ProcessGroupGloo
    if address is None:
        return cast(dist.ProcessGroup, gloo(store, rank, size, timeout))
    options = gloo._Options()  # type: ignore[attr-defined]
    options._devices = [gloo.create_device(hostname=address)]
    options._timeout = timeout
    return cast(dist.ProcessGroup, gloo(store, rank, size, options))


def nccl_group(store: dist.Store, rank: int, size: int, timeout: timedelta, device: torch.device) -> dist.ProcessGroup:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    group = dist.ProcessGroupNCCL(store, rank, size, options)
    group.eager_connect_single_device(device)
    return cast(dist.ProcessGroup, group)


def tables_of(module: nn.Module) -> tuple[Table, Table, Table]:
    """A module's own parameters, buffers and children, live."""
    return module._parameters, module._buffers, module._modules


def transient(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def inner_schedulers(scheduler: object) -> list[object]:
    """The schedulers that a SequentialLR or a ChainedScheduler steps."""
    return list(getattr(scheduler, "_schedulers", ()))


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside what `torch.compile` has returned, whose tensors have their usual names."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner
