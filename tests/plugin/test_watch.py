"""Which changes count as outputs that a validation keeps."""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torchmetrics import MeanMetric

from lightning_flodl.plugin.patches.script.watch import Watch, _outer_variables, fingerprint


class Holder(torch.nn.Module):
    shared = []  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.pooled, self.local = MeanMetric(), MeanMetric(sync_on_compute=False)
        self.by_class, self.meter, self.array = defaultdict(list), SimpleNamespace(total=0.0), np.zeros(4)
        self.register_buffer("confusion", torch.zeros(2, 2, dtype=torch.long))
        self.norm, self.nan, self.meter.owner = torch.nn.BatchNorm1d(2).eval(), float("nan"), self


@pytest.mark.parametrize(
    ("step", "kept"),
    [
        (lambda holder: holder.pooled(torch.ones(2)), False),
        (lambda holder: holder.norm(torch.ones(3, 2)), False),
        (lambda holder: holder.local.update(torch.ones(2)), True),
        (lambda holder: holder.by_class[1].append("a name"), True),
        (lambda holder: setattr(holder.meter, "total", 0.5), True),
        (lambda holder: holder.array.put(2, 1), True),
        (lambda holder: holder.confusion.data[0].add_(1), True),
        (lambda holder: holder.shared.append(1), True),
        (lambda holder: setattr(holder, "last", torch.zeros(1)), True),
    ],
)
def test_outputs_change_the_fingerprint(step, kept):
    holder = Holder()
    before = fingerprint([holder], set())
    step(holder)
    assert (fingerprint([holder], set()) != before) == kept


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_a_sparse_tensor_is_passed_over(layout):
    holder = Holder()
    holder.edges = torch.eye(3).to_sparse(layout=layout)
    assert fingerprint([holder], set()) == fingerprint([holder], set())


def test_a_hooks_variable_may_be_unset():
    outputs = []

    class Module:
        def validation_step(self):
            return outputs, never_set

    found = list(_outer_variables(Module()))
    never_set = None
    assert found[-1] is outputs


KEPT_BY_A_HELPER = []


def keep(output):
    KEPT_BY_A_HELPER.append(output)


def test_a_global_counts_though_only_a_helper_of_the_hook_names_it():
    class Module:
        def validation_step(self):
            keep(1)

    module = Module()
    before = fingerprint(_outer_variables(module), set())
    assert fingerprint(_outer_variables(module), set()) == before
    module.validation_step()
    assert fingerprint(_outer_variables(module), set()) != before


def test_a_file_that_a_global_stands_for_is_not_read(tmp_path):
    np.savez(tmp_path / "data.npz", values=np.ones(3))
    with np.load(tmp_path / "data.npz") as closed:
        pass
    assert fingerprint([closed], set()) == fingerprint([closed], set())


def test_what_cannot_be_looked_through_is_noticed_and_not_tried_again():
    class Proxy:
        looks = 0

        @property
        def __dict__(self):
            Proxy.looks += 1
            raise RuntimeError("not now")

    with Watch(SimpleNamespace(users_objects=lambda: ([Proxy()], set())), [], str) as watch:
        for _ in range(3):
            watch.batches_begin()
        watch.batches_end()
    assert watch.noticed and Proxy.looks == 1
