"""A few of the random projects, and proof that the comparison notices a difference."""

import copy
from dataclasses import replace

import pytest

from tests.differential.compare import compare, differences
from tests.differential.projects import Data, project

SEEDS = {
    2: (0, 2, 4, 6, 10, 12, 14, 26, 72, 82, 90, 96, 1002, 1004, 1006, 1014, 1036, 1050, 1072, 1082),
    3: (1, 3, 5, 15, 35, 37, 41, 53, 57, 87, 1001, 1003, 1005, 1007, 1011, 1013, 1015, 1017),
}


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.long)])
def test_random_projects_agree_with_ddp(processes, ranks):
    results = list(compare(SEEDS[ranks], processes.folder))
    assert [(each.ranks, ddp[0]["error"]) for each, ddp, _ in results] == [(ranks, None)] * len(SEEDS[ranks])
    assert not {each.seed: found for each, _, found in results if found}


def rank(shard):
    evaluations = [{"kind": "fit", "loaders": [[shard]]} for _ in range(2)]
    hooks = {"hooks": ["start", "end"], "trace": [], "counted": [10]}
    return hooks | {"epochs": {"0": [shard]}, "evaluations": evaluations, "error": None}


@pytest.mark.parametrize(
    ("path", "value", "found"),
    [
        (("epochs", "0"), [[1]], None),
        (("evaluations", 1, "loaders"), [[[1]]], None),
        (("hooks",), ["start", "start", "end"], "hooks of rank 1"),
        (("counted",), [10, 10], "counted of rank 1"),
        (("trace",), [["start", 0]], "trace of rank 1"),
        (("epochs", "0"), [[0]], "only under DDP [1]"),
        (("epochs", "0"), [[1, 0]], "samples of epoch 0"),
        (("evaluations", 0, "loaders"), [[[1]]], "evaluation 0"),
        (("evaluations", 1, "loaders"), [[]], "evaluation 1"),
        (("error",), "ValueError", "errors"),
    ],
)
def test_only_the_padding_may_go(path, value, found):
    data = Data(samples=3, batch_size=2, sampler="sequential", drop_last=False, workers=0)
    plain = replace(project(0), ranks=2, mode="cpu_cadence", habit="logs", train=data, evaluate=[data], trainer={})
    ddp = [rank([0, 2]), rank([1, 0])]
    ours = copy.deepcopy(ddp)
    ours[1]["epochs"] = {"0": [[1]]}
    place = ours[1]
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = value
    assert [found in each for each in differences(plain, ours, ddp)] == [True] * bool(found)
