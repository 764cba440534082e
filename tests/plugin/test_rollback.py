"""What is kept of an object, to undo the changes that hooks make to it."""

from types import SimpleNamespace

import torch

from lightning_flodl.plugin.fit.rollback import plain_attributes


def test_changes_in_place_can_be_undone():
    owner = SimpleNamespace(count=0, total=torch.zeros(2), scores=[1.0])
    kept = plain_attributes(owner)
    owner.count += 1
    owner.total += 1
    owner.scores += [2.0]
    vars(owner).update(kept)
    assert (owner.count, owner.total.tolist(), owner.scores) == (0, [0, 0], [1.0])
