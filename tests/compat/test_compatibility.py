"""Every case in every mode, against DDP. The selected cases of a mode share one cohort.

No case may depend on another, so each cohort takes them in an order of its own. FLODL_TEST_ORDER=WORD gives others.
"""

import fcntl
import hashlib
import json
import os
from contextlib import closing

import pytest
import torch

from lightning_flodl.core.options import MODES
from rig.processes import Processes, wait_until
from tests.compat.cases import CASES

ON_GPU = os.environ.get("FLODL_TEST_DEVICE") == "cuda"
WITH_THREE = [
    *("every_sample_once", "fewer_batches_than_ranks", "sync_is_ddp", "weighted_by_work", "val_check_interval"),
    *("one_cycle", "align_every", "accumulation", "checkpoint_by_steps", "streams_of_unequal_length", "epoch_values"),
    "torchmetrics_equal_one_process",
]
ON_THE_GPU = [
    *("every_sample_once", "sync_is_ddp", "weighted_by_work", "a_nan_is_rejected_and_dealt_again", "precision"),
    *("half_precision_keeps_small_averages", "an_exception_ends_the_run_with_a_save", "outer_rules_keep_their_state"),
    *("ema_teacher", "manual_optimization", "sync_batchnorm", "torchmetrics_equal_one_process", "one_cycle", "resume"),
    *("weight_averaging", "tensors_that_appear_late", "evaluation_is_shared_by_speed"),
    *("pieces_end_at_ddps_parameters", "frozen_tensors_take_no_place", "a_frozen_tensor_that_begins_to_change"),
    *("slices_end_at_ddps_parameters", "callbacks_keep_one_state_and_no_epoch_is_empty"),
    *("constraints_on_weights_hold_in_every_step", "all_ranks_flatten_to_the_same_start"),
    *("an_outer_optimizer_is_the_named_rule_and_resumes", "copies_of_a_model_travel_by_the_reducer"),
]
# The suite runs every case in these. In the other modes it runs those that a reducer bears on, and leaves the rest to
# the long tier.
ONE_OF_EACH_PACE = ("cpu_cadence", "cpu_async", "nccl_sync")
NAMES = {2: ON_THE_GPU if ON_GPU else list(CASES), 3: [] if ON_GPU else WITH_THREE}
# A cohort's first test waits for all of its cases. The limit that finds a hang is the one for a single case.
pytestmark = pytest.mark.timeout(1800)
CASE_SECONDS = 180


def run(mode, ranks, name):
    """One worker takes all the cases of a cohort."""
    marks = [pytest.mark.xdist_group(f"{mode}-{ranks}"), *[pytest.mark.gpu] * ON_GPU]
    marks += [pytest.mark.long] * (mode not in ONE_OF_EACH_PACE and (ranks == 3 or name not in ON_THE_GPU))
    return pytest.param(mode, ranks, name, marks=marks)


def selected(session, system, ranks):
    """The cases that the selected tests need from a cohort. Every worker sees the whole selection."""
    runs = [item.callspec.params for item in session.items if "cohorts" in getattr(item, "fixturenames", ())]
    names = {each["name"] for each in runs if each["ranks"] == ranks and system in ("ddp", each["mode"])}
    names = [name for name in names if system != "ddp" or CASES[name].ddp]
    order = f"{os.environ.get('FLODL_TEST_ORDER', '')} {system} {ranks}"
    return sorted(names, key=lambda name: hashlib.sha256(f"{order} {name}".encode()).digest())


def run_cohort(system, ranks, folder, names):
    with closing(Processes(folder)) as processes:
        processes.env["FLODL_TEST_SKIP_FSYNC"] = "1"  # A cohort writes thousands of small files, and loses no power.
        if set(names) <= {*WITH_THREE, *ON_THE_GPU}:  # None of those compiles a model.
            processes.defer_imports()
        started = processes.python("-m", "tests.compat.runner", system, ranks, folder, *names)
        for name in names:
            result = folder / f"{name}.0.json"
            wait_until(lambda: result.exists() or started.process.poll() is not None, name, CASE_SECONDS)  # noqa: B023
        started.succeeds()


@pytest.fixture(scope="module")
def cohorts(request, tmp_path_factory):
    """Gives each rank's result of a case. A cohort runs once, in the first worker that asks for it."""
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if hasattr(request.config, "workerinput") else base) / "compat"
    root.mkdir(exist_ok=True)

    def get(system, ranks, name):
        folder = root / f"{system}-{ranks}"
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                folder.mkdir()
                run_cohort(system, ranks, folder, selected(request.session, system, ranks))
        files = [folder / f"{name}.{rank}.json" for rank in range(ranks)]
        assert all(file.exists() for file in files), (folder / "output-0.log").read_text(errors="replace")[-4000:]
        outcomes = [json.loads(file.read_text()) for file in files]
        errors = [outcome["error"] for outcome in outcomes if "error" in outcome]
        assert not errors, "\n".join(errors)
        return [outcome["value"] for outcome in outcomes]

    get.root = root
    return get


@pytest.mark.parametrize(
    ("mode", "ranks", "name"), [run(mode, ranks, name) for ranks in NAMES for mode in MODES for name in NAMES[ranks]]
)
def test_case(cohorts, mode, ranks, name):
    expected = cohorts("ddp", ranks, name) if CASES[name].ddp else [None] * ranks
    for ours, ddp in zip(cohorts(mode, ranks, name), expected, strict=True):
        if not (isinstance(ddp, dict) and "sync" in ddp):
            assert ours == ddp
            continue
        assert ours.get("all") == ddp.get("all")
        if mode.endswith("_sync"):
            torch.testing.assert_close(ours["sync"], ddp["sync"], atol=2e-5, rtol=1e-4)


@pytest.mark.skipif(ON_GPU, reason="covered on the CPU")
@pytest.mark.parametrize(("mode", "ranks", "name"), [run("cpu_cadence", 2, "resume_across_strategies")])
def test_ddp_resumes_our_checkpoints(cohorts, processes, mode, ranks, name):
    expected = cohorts("ddp", ranks, name)
    cohorts(mode, ranks, name)
    folder = processes.folder / "again"
    (processes.folder / f"ddp-{ranks}").symlink_to(cohorts.root / f"{mode}-{ranks}")
    folder.mkdir()
    processes.python("-m", "tests.compat.runner", "ddp", ranks, folder, name).succeeds()
    assert json.loads((folder / f"{name}.0.json").read_text())["value"] == expected[0]
