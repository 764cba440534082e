"""What only a GPU can show. `FLODL_TEST_DEVICE=cuda pytest -m gpu` runs these and compatibility cases."""

from contextlib import closing

import pytest
import torch

from rig.processes import Processes
from tests.faults import every_hook
from tests.faults.runs import Run
from tests.faults.test_going_on import kill

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
AUTO = {"accelerator": "auto"}


@pytest.mark.parametrize("mode", ["cpu_sync", "cpu_cadence", "cpu_async"])
def test_gpu_and_cpu_ranks_in_one_cohort(processes, mode):
    run = Run(processes, mode=mode, trainer=AUTO)
    run.launch("cuda:0,cpu").succeeds()
    run.assert_finished(ranks=2, nominal=2)


@pytest.mark.parametrize("devices", [["cuda:0", "cpu"], ["cpu", "cuda:0"]])
def test_a_mixed_cohort_from_plain_python(processes, devices):
    run = Run(processes, trainer={**AUTO, "devices": 1}, strategy={"parallel_devices": devices})
    run.plain(1).succeeds()
    run.assert_finished(ranks=2, nominal=2)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("devices", ["cuda:0,cpu", "cpu,cuda:0"])
def test_collectives_of_cuda_tensors_reach_a_cpu_rank(processes, devices, precision):
    output = processes.python("-m", "tests.support.mixed_devices", devices, precision).succeeds()
    assert "cpu is done" in output and "cuda:0 is done" in output


def test_a_card_without_kernels_is_left_out(processes):
    """With both variables set, the driver finds no code that it may run, as for a card that the build leaves out."""
    processes.env |= {"CUDA_FORCE_PTX_JIT": "1", "CUDA_DISABLE_PTX_JIT": "1"}
    run = Run(processes, trainer=AUTO)
    assert "compute capability" in run.launch("cuda:0,cpu").succeeds()
    assert [end["counts"] for end in run.notes("end")] == [[1] * 1200]
    processes.cli("doctor").fails("compute capability")


def test_the_doctor_runs_a_kernel(processes):
    assert torch.cuda.get_device_name() in processes.cli("doctor").succeeds()


@pytest.mark.parametrize("how", every_hook.HOWS)
@pytest.mark.parametrize("hook", ["on_validation_end", "on_train_epoch_end", "on_train_end"])
@pytest.mark.parametrize("mode", ["cpu_cadence", "nccl_cadence"])
def test_a_stop_in_a_hook_on_the_gpu(processes, mode, hook, how):
    options = {"mode": mode, "devices": "cuda:0,cuda:0"}
    (folder := processes.folder / "unbroken").mkdir()
    with closing(Processes(folder)) as others:
        expected, calls = every_hook.unbroken(others, **options)
    stop = every_hook.Stop("module", hook, (calls[f"module.{hook}"] + 1) // 2, how)
    every_hook.carry_out(stop, expected, processes, **options)


def test_nccl_refuses_a_mixed_cohort(processes):
    Run(processes, mode="nccl_cadence", trainer=AUTO).launch("cuda:0,cpu").fails('Use mode="cpu_cadence"')


@pytest.mark.parametrize("mode", ["nccl_sync", "nccl_cadence"])
def test_nccl_forms_again_after_deaths(processes, mode):
    run = Run(processes, mode=mode, trainer=AUTO, faults=[kill("step", 0, 12), kill("reduce", 2, 45)])
    run.launch("cuda:0,cuda:0,cuda:0").succeeds()
    run.assert_fired()
    run.assert_finished(ranks=1, nominal=3)


def test_a_rank_whose_memory_is_capped_trains_in_pieces(processes):
    """A sample takes 256 MiB, and the second rank has 768, of which the allocator wastes one sample's worth."""
    run = Run(processes, trainer=AUTO, hungry=1)
    assert "set micro_batch" in run.launch("cuda:0,cuda:0").succeeds()
    run.assert_finished(ranks=1, nominal=2)
    (run.folder / "notes.jsonl").unlink()
    run.launch("cuda:0,cuda:0", "--micro-batch", "none,1").succeeds()
    assert all(end["steps"] for end in run.assert_finished(ranks=2, nominal=2))


UNPINNED = """
import torch
from lightning_flodl.rank import torch_internals
from tests.faults import train

stock = torch_internals.pin
torch_internals.pin = lambda tensor: stock(tensor) or stock(tensor)  # CUDA refuses the second.
train.main()
"""


def test_a_failure_to_pin_is_a_warning(processes):
    run = Run(processes, trainer={**AUTO, "devices": 1}, samples=400)
    (run.folder / "unpinned.py").write_text(UNPINNED)
    assert "could not be pinned" in processes.python("unpinned.py", run.script[1]).succeeds()
    run.assert_finished(ranks=1, nominal=1)
