"""An optimizer keeps its own device's flags when it loads the state of another."""

import pytest
import torch

from lightning_flodl.engine.model.kernel_flags import KernelFlags


def stepped(optimizer):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return optimizer


def weight(device="cpu"):
    return torch.nn.Parameter(torch.ones(2, device=device))


def test_each_group_keeps_its_flags_and_takes_the_rest():
    theirs = stepped(torch.optim.Adam([{"params": [weight()]} for _ in range(3)], lr=0.5, fused=True))
    ours = torch.optim.Adam([{"params": [weight()], "foreach": False}, {"params": [weight()]}], foreach=True)
    flags = KernelFlags([ours])
    ours.add_param_group({"params": [weight()], "fused": True, "foreach": None})  # As BaseFinetuning restores one.
    ours.load_state_dict(theirs.state_dict())
    flags.restore()
    options = [(group["fused"], group["foreach"], group["lr"]) for group in ours.param_groups]
    assert options == [(None, False, 0.5), (None, True, 0.5), (None, True, 0.5)]
    assert [state["step"] for state in stepped(ours).state.values()] == [2, 2, 2]


@pytest.mark.parametrize("flag", ["fused", "capturable"])
def test_the_step_count_moves_to_where_the_kernel_wants_it(flag):
    ours = torch.optim.Adam([parameter := weight("meta")], **{flag: True})
    flags = KernelFlags([ours])
    ours.load_state_dict(stepped(torch.optim.Adam([weight()])).state_dict())
    assert ours.state[parameter]["step"].device.type == "cpu"
    flags.restore()
    assert ours.param_groups[0][flag] and ours.state[parameter]["step"].device.type == "meta"
