"""Runs the cohorts, and says where a project's record differs from DDP's by more than is promised."""

import json
from collections import Counter
from contextlib import closing, suppress
from itertools import chain, zip_longest

from rig.processes import Processes, wait_until
from tests.differential.projects import SHARDED, project

PROJECT_SECONDS = 90


def record(system, projects, folder):
    """Each seed's record for each rank. One that ends or hangs its cohort is an error, and a new cohort goes on."""
    folder.mkdir(parents=True, exist_ok=True)
    records, ranks = {}, projects[0].ranks

    def paths(seed):
        return [folder / f"{seed}.{rank}.json" for rank in range(ranks)]

    def done(seed):
        return all(path.exists() for path in paths(seed))

    while seeds := [each.seed for each in projects if each.seed not in records and not done(each.seed)]:
        with closing(Processes(folder)) as processes:
            processes.defer_imports()
            started = processes.python("-m", "tests.differential.runner", system, folder, *seeds)
            for seed in seeds:
                with suppress(AssertionError):
                    wait_until(lambda: done(seed) or started.process.poll() is not None, seed, PROJECT_SECONDS)  # noqa: B023
                if not done(seed):
                    records[seed] = [{"error": f"it hung, or ended its process:\n{started.output[-2000:]}"}] * ranks
                    processes.kill()
                    break
    seeds = [each.seed for each in projects if each.seed not in records]
    return records | {seed: [json.loads(path.read_text()) for path in paths(seed)] for seed in seeds}


def _samples(batches_of_ranks):
    return Counter(chain.from_iterable(chain.from_iterable(batches_of_ranks)))


def _once(samples, data):
    """Unless the script itself repeats them."""
    return data.sampler in ("repeats", "distributed") or max(samples.values(), default=1) == 1


def _without_padding(here, there, data, *, dropping=False):
    """DDP's samples. With `dropping`, less those of a last batch that only its padding filled."""
    ours, ddp = _samples(here), _samples(there)
    if not _once(ours, data) or ours - ddp:
        return False
    padding = len(here) - 1
    if dropping and padding:
        return (ddp - ours).total() < padding + data.batch_size
    return (ddp - ours).total() <= padding and ours.keys() == ddp.keys()


def _as_many(here, there, project):
    """DDP's number of batches, or fewer where a step that ends a shard is short."""
    short = project.ranks * (project.trainer.get("accumulate_grad_batches", 1) - 1)
    return _once(_samples(here), project.train) and 0 <= sum(map(len, there)) - sum(map(len, here)) <= short


def _odd(ours, ddp):
    return f"only here {sorted((ours - ddp).elements())}, only under DDP {sorted((ddp - ours).elements())}"


def _in_order(key, ours, ddp):
    for rank, (here, there) in enumerate(zip(ours, ddp, strict=True)):
        pairs = enumerate(zip_longest(here[key], there[key]))
        if (at := next((at for at, (one, other) in pairs if one != other), None)) is not None:
            yield f"{key} of rank {rank}: {here[key][at : at + 3]}, and under DDP {there[key][at : at + 3]}"
            return


def _global_batches(batches_of_ranks):
    return [set(chain.from_iterable(batches)) for batches in zip(*batches_of_ranks, strict=True)]


def _training(project, ours, ddp):
    """Speeds decide which batches are left out at `max_steps`, and by a limit on the script's own shards."""
    data, epochs = project.train, sorted({epoch for rank in (*ours, *ddp) for epoch in rank["epochs"]})
    at_max_steps = ddp[0]["hooks"][-1].endswith(f" step {project.trainer.get('max_steps')}")
    limited = data.sampler in SHARDED and "limit_train_batches" in project.trainer
    for epoch in epochs:
        here, there = ([rank["epochs"].get(epoch, []) for rank in ranks] for ranks in (ours, ddp))
        if project.deal == "samples":
            if _global_batches(here) != _global_batches(there):
                yield f"global batches of epoch {epoch}: {here}, and under DDP {there}"
        elif project.is_in_step:
            if here != there:
                yield f"batches of epoch {epoch}: {here}, and under DDP {there}"
        elif project.counting in ("turns", "own counter"):  # From the sign on, the epochs keep DDP's padding.
            if _samples(here) - _samples(there) and not (limited or at_max_steps):
                yield f"samples of epoch {epoch}: {_odd(_samples(here), _samples(there))}"
        elif not _without_padding(here, there, data, dropping=data.drop_last) and not (
            (limited or (at_max_steps and epoch == epochs[-1])) and _as_many(here, there, project)
        ):
            yield f"samples of epoch {epoch}: {_odd(_samples(here), _samples(there))}"


def _evaluations(project, ours, ddp):
    kinds = [[each["kind"] for each in rank["evaluations"]] for rank in (*ours, *ddp)]
    if kinds != [kinds[-1]] * len(kinds):
        yield f"evaluations: {kinds}"
        return
    unnoticed = project.habit == "logs" and not project.mode.endswith("_sync")
    for at, kind in enumerate(kinds[0]):
        free = unnoticed and kind == "fit" and "fit" in kinds[0][:at]
        for number, data in enumerate(project.evaluate):
            here, there = ([rank["evaluations"][at]["loaders"][number] for rank in ranks] for ranks in (ours, ddp))
            if here != there and not (free and _without_padding(here, there, data)):
                yield f"evaluation {at} ({kind}), loader {number}: {here}, and under DDP {there}"
                return


def differences(project, ours, ddp):
    """A project that Lightning refuses under DDP must be refused in the same words."""
    errors = [[rank["error"] for rank in ranks] for ranks in (ours, ddp)]
    if any(chain(*errors)):
        same = errors[0][0] == errors[1][0] and all(errors[0])
        return [] if same else [f"errors: {errors[0]}, and under DDP {errors[1]}"]
    traces = [found for key in ("hooks", "trace", "counted") for found in _in_order(key, ours, ddp)]
    return [*traces, *_training(project, ours, ddp), *_evaluations(project, ours, ddp)]


def compare(seeds, folder):
    """Yields each project with DDP's record and its differences. Records that `folder` has are not made again."""
    projects = [project(seed) for seed in seeds]
    for ranks in sorted({each.ranks for each in projects}):
        alike = [each for each in projects if each.ranks == ranks]
        ddp, ours = (record(system, alike, folder / system) for system in ("ddp", "elche"))
        for each in alike:
            yield each, ddp[each.seed], differences(each, ours[each.seed], ddp[each.seed])
