"""A seeded few of the stops in `every_hook`."""

import random
from contextlib import closing

import pytest

from rig.processes import Processes
from tests.faults import every_hook

SEED = 0
pytestmark = pytest.mark.xdist_group("every hook")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with closing(Processes(tmp_path_factory.mktemp("unbroken"))) as processes:
        return every_hook.unbroken(processes)


@pytest.mark.parametrize("how", every_hook.HOWS)
def test_a_run_that_is_stopped_in_a_hook_ends_as_an_unbroken_one(processes, unbroken, how):
    expected, calls = unbroken
    assert expected["step"] == 32 and expected["callbacks"][2]["best_model_path"].endswith("step=16.ckpt")
    # Most hooks run for each batch. Those that end a validation or an epoch have the most to lose.
    at_boundaries = {name: count for name, count in calls.items() if name.endswith(("epoch_end", "validation_end"))}
    stop = random.Random(f"{SEED} {how}").choice(list(every_hook.stops(at_boundaries, [how], SEED)))
    every_hook.carry_out(stop, expected, processes)


def test_steps_that_make_up_for_a_lost_rank_leave_the_next_validation_at_its_logged_step(processes, unbroken):
    """The other rank has taken its last step before the validation, and then gets the lost rank's batches."""
    expected, _ = unbroken
    every_hook.carry_out(every_hook.Stop("module", "on_train_batch_start", 2, "kill rank 0"), expected, processes)
