"""Which fit of a resumed script gets the saved state, and which host's state that is."""

from contextlib import closing

import pytest

from lightning_flodl.core.cohort.fits import Fit
from lightning_flodl.core.errors import UsageError
from lightning_flodl.core.protocol import messages as m
from lightning_flodl.sidecar.folders import Folders
from lightning_flodl.sidecar.held import Held
from lightning_flodl.sidecar.other_hosts import OtherHosts
from lightning_flodl.wire import files
from lightning_flodl.wire.states import States


def fit_of(rate="0.1", fold="0", epochs="3"):
    return m.Identity({"the module's class": "Net", "lr": rate}, {"the training data": fold}, {"max_epochs": epochs})


@pytest.fixture
def resumed(tmp_path):
    """Opens a run whose last fit was stopped at step 5, or had `finished`."""
    with closing(Folders("again")) as folders:

        def open_run(*identities, finished=False, hosts=(), whole=True):
            (path := tmp_path / "shutdown.ckpt").write_bytes(b"state")
            states = States(tmp_path, "run")
            for number, identity in enumerate(identities, 1):
                states.fits[number] = Fit(number, identity, finished=finished or number < len(identities))
            states.hosts = list(hosts)
            states.add(str(path), len(identities), 5, whole=whole)
            folders.open_own(tmp_path, [], fixed=True, resume=True)
            return folders

        yield open_run


def takers(folders, *identities):
    return [bool(folders.open_fit(count, identity).resume) for count, identity in enumerate(identities, 1)]


@pytest.mark.parametrize(
    ("folds", "expected"),
    [("012", [False, True, False]), ("12", [True, False]), ("1", [True])],
    ids=["runs all again", "skips the finished one", "runs only that one"],
)
def test_the_state_goes_to_the_fold_that_saved_it(resumed, folds, expected):
    folders = resumed(fit_of(fold="0"), fit_of(fold="1"))
    assert takers(folders, *(fit_of(fold=fold) for fold in folds)) == expected


def test_fits_that_are_alike_go_by_their_order(resumed):
    assert takers(resumed(fit_of(), fit_of()), fit_of(), fit_of(), fit_of()) == [False, True, False]


def test_a_fit_may_be_made_longer(resumed):
    assert takers(resumed(fit_of(epochs="3")), fit_of(epochs="9")) == [True]


@pytest.mark.parametrize(
    ("other", "named"), [(fit_of(rate="0.2", fold="1"), "lr"), (fit_of(fold="2"), "training data")]
)
def test_another_fit_in_its_place_is_refused_by_name(resumed, other, named):
    with pytest.raises(UsageError, match=f"(?s)state of another fit.*{named}"):
        takers(resumed(fit_of(fold="0"), fit_of(fold="1")), other)


def test_a_finished_fits_state_does_not_bar_the_next(resumed):
    assert takers(resumed(fit_of(), finished=True), fit_of(rate="0.2")) == [False]


def test_a_folder_that_does_not_describe_its_fits_counts_them(resumed):
    """As release 0.3.0 left it."""
    folders = resumed(m.Identity(), m.Identity())
    first = folders.open_fit(1, fit_of())
    assert (first.resume, folders.mark(1), folders.states.run) == ("", ".fit1", "run")
    assert folders.open_fit(2, fit_of(fold="1")).resume.endswith("shutdown.ckpt") and folders.mark(2) == ""


def hello(hosts, number, name):
    hosts.on_hello(number, m.Hello(name=name, devices=("cpu",)))


def test_a_resume_takes_the_newest_state_of_any_host(resumed, tmp_path):
    folders = resumed(fit_of(), hosts=["old", "new", "same"])
    hosts = OtherHosts(folders, 60, lambda: 0.0)
    for number, name in enumerate(["old", "new", "same"]):
        hello(hosts, number, name)
    assert hosts.on_holds(0, m.Holds(1, 4)) is None
    assert hosts.on_holds(1, m.Holds(1, 9)) is not None
    assert hosts.on_holds(2, m.Holds(1, 9)) is None
    assert hosts.are_awaited()
    hosts.on_uploaded(1, str(tmp_path / "copy.ckpt"))
    assert not hosts.are_awaited() and (folders.resume.step, folders.resume.path) == (9, str(tmp_path / "copy.ckpt"))


@pytest.mark.parametrize("whole", [False, True])
def test_a_hosts_checkpoint_beats_a_recovery_file_of_its_step(resumed, whole):
    hosts = OtherHosts(resumed(fit_of(), hosts=["box"], whole=whole), 60, lambda: 0.0)
    hello(hosts, 0, "box")
    assert (hosts.on_holds(0, m.Holds(1, 5)) is None) == whole


def test_the_wait_for_a_host_is_bounded(resumed):
    now = [0.0]
    hosts = OtherHosts(resumed(fit_of(), hosts=["gone"]), 60, lambda: now[0])
    assert hosts.are_awaited()
    now[0] = 61.0
    assert not hosts.are_awaited()


def test_a_host_that_is_lost_in_its_upload_is_not_waited_for(resumed):
    folders = resumed(fit_of(), hosts=["box"])
    hosts = OtherHosts(folders, 60, lambda: 0.0)
    hello(hosts, 0, "box")
    hosts.on_holds(0, m.Holds(1, 9))
    hosts.on_lost(0)
    assert not hosts.are_awaited() and folders.resume.step == 5


def test_a_host_offers_only_what_it_saved_for_that_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "shutdown.ckpt").write_bytes(b"state")
    Held("../run", "box", ["train.py"]).add(m.Wrote(path=str(path), file=str(path), fit=1, step=7))
    held = Held("../run", "box", ["train.py"])
    assert held.newest().step == 7 and held.folder.resolve().is_relative_to(tmp_path / "elche")
    assert Held("another", "box", ["train.py"]).newest() is None
    files.write_record(files.metadata_path(path), kind="checkpoint", run="another", step=2)
    assert held.newest() is None
