"""The user's own collectives."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn as differentiable
from torch.distributed.device_mesh import init_device_mesh
from torchmetrics import MeanMetric

from lightning_flodl import RunAborted
from tests.compat.kit import Net, case, everyone, loader


def every_collective(module):
    rank, size, strategy = module.global_rank, module.trainer.world_size, module.trainer.strategy
    own = torch.tensor([rank + 1.0, 2.0])
    total, highest, sent, gathered = own.clone(), own.clone(), own.clone(), torch.zeros(2 * size)
    dist.all_reduce(total)
    dist.all_reduce(highest, dist.ReduceOp.MAX)
    dist.broadcast(sent, 1)
    dist.all_gather_into_tensor(gathered, own)
    objects = [None] * size
    dist.gather_object({"rank": rank}, objects if rank == 0 else None)
    letter = own.clone()
    if rank < 2:
        (dist.send if rank else dist.recv)(letter, 1 - rank)
    strategy.barrier()
    tensors = (total, highest, sent, gathered, letter, module.all_gather(own), strategy.reduce(own.clone()))
    votes = [strategy.reduce_boolean_decision(rank == 0, all=every) for every in (True, False)]
    return [[tensor.tolist() for tensor in tensors], objects, strategy.broadcast(f"from {rank}", 1), votes]


@case
def collectives_outside_the_batch_loop(kit):
    class Talking(Net):
        def on_train_epoch_end(self):
            self.results = every_collective(self)

    kit.fit(Talking())
    group, value = dist.new_group([0], backend="gloo"), torch.ones(1)
    dist.all_reduce(value, group=dist.new_group(backend="gloo"))
    return [kit.model.results, every_collective(kit.model), value.item(), dist.get_world_size(group)]


def at_the_end_of_an_epoch(kit, function):
    class Talking(Net):
        def on_train_epoch_end(self):
            self.result = function(self)

    kit.fit(Talking(), train=loader(16), val=None, max_epochs=1)
    return kit.model.result


def plain(value):
    return value.tolist() if isinstance(value, torch.Tensor) else [plain(each) for each in value]


@case
def every_kind_of_collective(kit):
    # Not above: this import takes a second, which the cohorts without this case would pay too.
    import torch.distributed._functional_collectives as functional

    def kinds(module):
        rank, world, results = module.global_rank, dist.group.WORLD, {}
        other = 1 - rank

        def own(*shape):
            return torch.arange(torch.Size(shape).numel()).view(shape) + 10.0 * rank + 1

        def filled(name, call, *outputs):
            call(*outputs)
            results[name] = plain(outputs)

        def coalesced(*tensors):
            with dist._coalescing_manager():
                for tensor in tensors:
                    dist.all_reduce(tensor)

        def posted_first(first, second):
            works = [dist.irecv(first, other), dist.irecv(second, other)]
            works += [dist.isend(own(1), other), dist.isend(own(2), other)]
            for work in reversed(works):
                work.wait()

        def batched(letter):
            for work in dist.batch_isend_irecv(
                [dist.P2POp(dist.irecv, letter, other), dist.P2POp(dist.isend, own(2), other)]
            ):
                work.wait()

        filled("async", lambda x: dist.all_reduce(x, async_op=True).get_future().wait(), own(2))
        filled("complex", lambda x: dist.all_reduce(torch.view_as_complex(x)), own(2))
        filled("coalesced", lambda *xs: dist.all_reduce_coalesced(list(xs)), own(2), own(3))
        filled("coalescing", coalesced, own(2), own(3))
        filled("gather coalesced", lambda *xs: dist.all_gather_coalesced([[x] for x in xs], [own(2)]), own(2), own(2))
        filled("scatter", lambda x: dist.scatter(x, list(own(2, 2)) if rank else None, 1), own(2))
        filled("reduce_scatter", lambda x: dist.reduce_scatter_tensor(x, own(4)), own(2))
        splits = [[1, 3], [2, 1]][rank], [[1, 2], [3, 1]][rank]
        filled("all_to_all", lambda x: dist.all_to_all_single(x, own(3 + rank), *splits), own(4 - rank))
        filled("posted first", posted_first, own(1), own(2))
        filled("batched", batched, own(2))
        filled("mesh", lambda x: dist.all_reduce(x, group=init_device_mesh("cpu", (2,)).get_group()), own(2))
        grid = init_device_mesh("cpu", (2, 1), mesh_dim_names=("data", "model"))
        filled(
            "grid",
            lambda *xs: [dist.all_reduce(x, group=grid.get_group(at)) for at, x in enumerate(xs)],
            own(1),
            own(1),
        )
        filled("any source", lambda x: dist.send(x, 0) if rank else results.update(source=dist.recv(x)), own(2))
        if hasattr(dist, "gather_single") and not kit.ddp:  # From torch 2.14 on.
            dist.gather_single(own(2), whole := torch.zeros(2, 2), 1)
            assert plain(whole) == [[[0, 0], [0, 0]], [[1, 2], [11, 12]]][rank]
        dist.reduce(total := own(2), 1)
        dist.all_reduce(sparse := own(2).to_sparse())
        results |= {"reduce": plain(total) * rank, "sparse": plain(sparse.to_dense())}
        for group in (world, dist.new_group(), grid["data"]):
            results.setdefault("functional", []).append(
                plain(
                    [
                        functional.all_reduce(own(2), "sum", group),
                        functional.all_gather_tensor(own(2), 0, group),
                        functional.reduce_scatter_tensor(own(4), "sum", 0, group),
                        functional.all_to_all_single(own(4), None, None, group),
                        functional.broadcast(own(2), 1, group),
                        *functional.all_reduce_coalesced([own(1), own(2)], "max", group),
                        *functional.all_gather_into_tensor_coalesced([own(1), own(2)], group),
                    ]
                )
            )
        leaf = own(2).requires_grad_()
        (differentiable.all_reduce(leaf) * own(2) + module.all_gather(leaf, sync_grads=True)).sum().backward()
        sent, scattered, letter = [{"from": rank}], [None], [rank]
        dist.broadcast_object_list(sent, 1)
        dist.scatter_object_list(scattered, ["a", "bc"], 0)
        (dist.send_object_list if rank else dist.recv_object_list)(letter, other)
        nested = module.all_gather({"a": [own(1), 2.0 + rank], "names": ["x"] * rank})
        alone, _ = dist.new_subgroups(1)
        means = [module.trainer.strategy.reduce(own(1), group) for group in (alone, dist.new_group(backend="gloo"))]
        return [results, plain([leaf.grad, nested["a"], means]), sent, scattered, letter]

    return at_the_end_of_an_epoch(kit, kinds)


@case(ddp=False)
def unequal_lengths_raise_on_every_rank(kit):
    def gathers(module):
        rank = module.global_rank
        own, lists = torch.ones(3 + rank), {"a": [torch.ones(1)] * (3 + rank), "b": [1.0] * (4 - rank)}
        rooms = [torch.empty_like(own) for _ in range(2)]
        for call, text in (
            (lambda: module.all_gather(lists), r"data\['a'\] has 3 items on rank 0, 4 items on rank 1"),
            (lambda: module.all_gather([{"loss": own}] * rank), "data has 0 items on rank 0, 1 items on rank 1"),
            (lambda: module.all_gather(dict.fromkeys(["ab", "ba"][rank], 1)), "keys 'a', 'b' on rank 0"),
            (lambda: module.all_gather(own), r"\(3,\).*\(4,\)"),
            (lambda: module.all_gather([1, 0.5][rank]), "int32.*float32"),
            (lambda: dist.all_gather_into_tensor(torch.empty(2 * len(own)), own), r"\(6,\).*\(7,\)"),
            (lambda: dist.gather(own, None if rank else rooms), r"\(3,\).*\(4,\)"),
            (lambda: dist.broadcast(own, 0), r"\(4,\).*\(3,\)"),
            (lambda: dist.all_reduce(own), r"\(3,\), \(4,\)"),
        ):
            with pytest.raises(RuntimeError, match=f"{text}.*all_gather_object"):
                call()
        dist.all_gather(fitting := [torch.empty(3), torch.empty(4)], own)
        assert plain(fitting) == [[1] * 3, [1] * 4]

    at_the_end_of_an_epoch(kit, gathers)
    with pytest.raises(RuntimeError, match="0 items on rank 0"):
        kit.model.all_gather([1] * kit.last.global_rank)


@case(ddp=False)
def other_calls_need_a_gloo_group(kit):
    import torch.distributed.checkpoint as distributed_checkpoint

    def calls(module):
        gloo, value, state = dist.new_group(backend="gloo"), torch.ones(1), {"weight": torch.ones(2)}
        with ThreadPoolExecutor(1) as pool:
            for call in (dist.barrier, lambda: dist.isend(value, 0), module.trainer.strategy.barrier):
                with pytest.raises(RuntimeError, match=r"(barrier|send) was called from another thread.*gloo"):
                    pool.submit(call).result()
            pool.submit(dist.all_reduce, value, group=gloo).result()
        with pytest.raises(ValueError, match=r"monitored_barrier.*GLOO"):
            dist.monitored_barrier()
        dist.monitored_barrier(gloo)
        with pytest.raises(AssertionError, match=r"async save.*gloo"):
            distributed_checkpoint.async_save(state, checkpoint_id=kit.folder / "refused")
        saving = distributed_checkpoint.async_save(state, checkpoint_id=kit.folder / "saved", process_group=gloo)
        module.trainer.save_checkpoint(kit.folder / "meanwhile.ckpt")
        saving.result()
        distributed_checkpoint.load(loaded := {"weight": torch.zeros(2)}, checkpoint_id=kit.folder / "saved")
        assert value == 2 and loaded["weight"].tolist() == [1, 1]
        with pytest.raises(dist.DistStoreError, match=f"recv waited .* for rank {1 - module.global_rank} on"):
            dist.irecv(value, 1 - module.global_rank, tag=77).wait(timedelta(seconds=0.02))

    at_the_end_of_an_epoch(kit, calls)
    assert kit.checkpoints() == ["meanwhile.ckpt"]


@case(ddp=False)
def collectives_in_the_save_of_a_halted_run(kit):
    class Saving(Net):
        def on_train_start(self):
            self.gloo = dist.new_group(backend="gloo")

        def on_train_epoch_end(self):
            raise KeyError("a bug")

        def on_save_checkpoint(self, checkpoint):
            dist.all_gather_object(gathered := [None] * dist.get_world_size(self.gloo), "state", self.gloo)
            dist.broadcast(value := torch.ones(1), 0)
            sent = self.trainer.strategy.broadcast("sent", 1)
            checkpoint["mine"] = [gathered[0], value.item(), sent, len(self.all_gather([1, 2]))]

    with pytest.raises((KeyError, RunAborted), match="a bug"):
        kit.fit(Saving(), train=loader(16), val=None, elche={"resilience": {"save_path": kit.folder / "halted.ckpt"}})
    assert torch.load(kit.folder / "halted.ckpt", weights_only=False)["mine"] == ["state", 1, "sent", 2]


@case(ddp=False)
def the_default_group_comes_back(kit):
    for _ in range(2):
        at_the_end_of_an_epoch(kit, lambda module: dist.barrier(dist.new_group(backend="gloo")))
        dist.destroy_process_group()
    assert at_the_end_of_an_epoch(kit, lambda module: everyone(module.global_rank)) == [0, 1]


@case(ddp=False)
def collectives_inside_a_window(kit):
    kit.fit(train=loader(8), val=None, max_epochs=1)
    gloo = dist.new_group(backend="gloo")
    calls = {
        "allreduce on a group from new_group": lambda module: dist.all_reduce(torch.ones(1), group=gloo),
        "all_gather": lambda module: module.all_gather(torch.ones(1)),
        "all_reduce": lambda module: dist.all_reduce(torch.ones(1)),
        "barrier": lambda module: module.trainer.strategy.barrier(),
        "broadcast": lambda module: module.trainer.strategy.broadcast(1),
        "a torchmetrics sync": lambda module: module.metric(torch.ones(1, device=module.device)),
    }
    for name, call in calls.items():

        class Talking(Net):
            def training_step(self, batch, batch_idx, call=call):
                call(self)
                return super().training_step(batch, batch_idx)

        model = Talking()
        model.metric = MeanMetric(dist_sync_on_step=True)
        if not kit.windowed:
            assert kit.fit(model, train=loader(24))[-1][2] == 12 // kit.ranks
            continue
        with pytest.raises(RuntimeError, match=f"{name} was called inside a window.*cpu_sync") as caught:
            kit.fit(model)
        assert isinstance(caught.value, RunAborted) or any(entry.name == "training_step" for entry in caught.traceback)


@case(ddp=False)
def a_collective_on_one_rank_is_named(kit):
    class OneSided(Net):
        def on_train_epoch_end(self):
            if self.global_rank == 0:
                self.all_gather(torch.ones(1))

    with pytest.raises(RunAborted, match=r"rank 0 on \S+ is in all_gather at .*collectives.py:\d+"):
        kit.fit(OneSided())
