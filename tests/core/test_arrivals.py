"""What `launch` says while it waits for hosts and ranks."""

import pytest

from lightning_flodl.core.cohort.commands import Note
from lightning_flodl.core.cohort.membership import OWN_HOST, Admission
from lightning_flodl.core.coordinator import Coordinator, Received, Tick
from lightning_flodl.core.options import Settings
from lightning_flodl.core.protocol import messages as m


class Launch:
    """A coordinator whose hosts have one rank each. `said` has the notes that its user sees, joins aside."""

    def __init__(self, admission):
        self.core, self.now, self.said = Coordinator(admission, "run", 0.0), 0.0, []

    def handle(self, event):
        notes = [each.text for each in self.core.handle(event, self.now) if isinstance(each, Note)]
        self.said += [text for text in notes if "joined with" not in text]

    def join(self, name):
        self.handle(Received(len(self.core.roster.hosts), m.Hello(name=name, devices=("cpu",), local=name == "own")))
        return self

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            for host in self.core.roster.hosts.values():
                host.heard = self.now
            self.handle(Tick())
        return self.said


@pytest.mark.parametrize(
    ("admission", "awaited"),
    [
        (Admission(3), "2 more rank(s), to have --min-ranks 3; the run gives up in 299 s"),
        (Admission(1, 4), "3 more rank(s), to have --target-ranks 4; the run starts anyway in 299 s"),
        (Admission(expected=(OWN_HOST, "a", "b")), "a, b; the run starts anyway in 299 s"),
        (Admission(2, expected=("a",)), "a, and for 1 more rank(s), to have --min-ranks 2; the run gives up in 299 s"),
        (Admission(start="manual"), "`flodl-lightning start`"),
        (Admission(start="manual", expected=("a",)), "`flodl-lightning start` (a not joined yet)"),
        (Admission(start="hybrid"), "`flodl-lightning start`; the run starts anyway in 299 s"),
        (
            Admission(1, 2, start="hybrid"),
            "1 more rank(s), to have --target-ranks 2, or for `flodl-lightning start`; the run starts anyway in 299 s",
        ),
    ],
)
def test_it_says_whom_it_waits_for_and_for_how_long(admission, awaited):
    assert Launch(admission).join("own").wait(5) == [f"waiting for {awaited}"]


def test_it_speaks_again_at_each_change_and_twice_a_minute_and_names_who_never_came():
    launch = Launch(Admission(timeout=50, expected=(OWN_HOST, "a", "b"))).join("own")
    launch.wait(9)
    assert launch.join("a").wait(41) == [
        "waiting for a, b; the run starts anyway in 49 s",
        "waiting for b; the run starts anyway in 40 s",
        "waiting for b; the run starts anyway in 10 s",
        "starting 2 rank(s) on 2 host(s), without b",
    ]


def test_a_run_that_gives_up_names_who_never_came():
    launch = Launch(Admission(2, timeout=5, expected=(OWN_HOST, "a"))).join("own")
    launch.wait(5)
    assert "Nothing was heard from a." in launch.core.verdict and not launch.core.awaited


def test_a_usual_start_is_quiet_and_a_slow_rank_is_named():
    launch = Launch(Admission(expected=(OWN_HOST, "a")))
    assert launch.wait(3) == []
    launch.join("own").join("a").handle(Received(0, m.FromRanks(((0, m.Configure(Settings(), "")),))))
    assert launch.wait(10) == ["starting 2 rank(s) on 2 host(s)"]
    assert launch.wait(10)[1:] == ["waiting for rank 1 on a to get through the script's start-up"]
    launch.handle(Received(1, m.FromRanks(((1, m.Configure(Settings(), "")),))))
    assert len(launch.wait(100)) == 2 and not launch.core.awaited


def test_a_resume_waits_for_the_hosts_that_it_had():
    launch = Launch(Admission())
    launch.core.is_held_back = lambda: True
    assert "may hold a newer state" in launch.join("own").core.awaited
