"""Run records that are made without processes: by the simulator's coordinator, or told window by window."""

from dataclasses import fields, replace

from lightning_flodl.core.cohort import commands as c
from lightning_flodl.core.options import Settings
from lightning_flodl.core.protocol import messages as m
from lightning_flodl.core.report import WindowCauses, WindowReport
from lightning_flodl.sidecar.records import Records
from lightning_flodl.views.figures import Live
from tests.simulator.world import Simulation


def simulated(scenario, folder, seed=0, look=lambda core, records: None):
    """The call as the coordinator's shell would record it. `look` runs after each event."""
    world = Simulation(scenario, seed)
    records, handle = Records(folder, lambda: world.now), world.core.handle

    def recording(event, now):
        for command in (commands := handle(event, now)):
            match command:
                case m.Configure():
                    records.open_job(folder, command, world.core.roster.view(), (), ours=True)
                case c.Committed(m.Commit(outcome=m.Outcome(report=report))):
                    records.window(report, command.causes)
                case c.CloseRoot():
                    records.close_job()
                case c.Note():
                    records.note(command)
        look(world.core, records)
        return commands

    world.core.handle = recording
    world.run()
    records.close()
    return records.history.calls[-1]


class Teller:
    """Tells Records of calls in which ranks take `costs` seconds a step, by a clock of its own."""

    def __init__(self, folder, costs=(0.01, 0.025), hosts=None):
        self.now, self.folder, self.costs = 0.0, folder, costs
        self.view = m.View(tuple(range(len(costs))), hosts or ("box",) * len(costs), ())
        self.records = Records(folder, lambda: self.now)

    @property
    def call(self):
        return self.records.history.calls[-1]

    def open(self, settings=None, call="fit", *, ours=True, after=""):
        self._windows = 0
        configure = m.Configure(settings or Settings(), "", call=call)
        self.job = self.records.open_job(self.folder, configure, self.view, (), ours=ours, after=after)
        for member, host in enumerate(self.view.hosts):
            device = m.Device(device=f"cuda:{member}", name=f"Card {member}", peak=2**30, capacity=2**33)
            self.records.told(device, member, member, host)
        return self

    def live(self, steps=None):
        return Live(self.records.elapsed, steps=steps or {})

    def change_ranks(self, costs):
        """From the next window on, the cohort has these members, each with its seconds for a step."""
        hosts = dict(zip(self.view.members, self.view.hosts, strict=True))
        self.view = m.View(tuple(costs), tuple(hosts.get(member, "new") for member in costs), ())
        self.costs = tuple(costs.values())

    def pause(self, activity, seconds, **losses):
        self.records.told(m.Doing(activity), 0, 0, "")
        self.now += seconds
        self.records.told(m.Doing(""), 0, 0, "")
        if losses:
            self.records.told(m.Evaluated(losses), 0, 0, "")

    def window(self, busy=1.0, reduce=0.0, steps=None, **facts):
        """The ranks step for `busy` seconds unless they are given `steps`. `facts` are fields of the row."""
        steps = steps or tuple(round(busy / cost) for cost in self.costs)
        computed = tuple(count * cost for count, cost in zip(steps, self.costs, strict=True))
        seconds, zeros = max(computed) + reduce, (0.0,) * len(steps)
        self.now, self._windows = self.now + seconds, self._windows + 1
        place = (self._windows, 0, self._windows, self.records.elapsed, seconds, reduce, min(steps))
        waits = tuple(seconds - each for each in computed)
        ranks = (self.view.members, self.view.hosts, steps, steps, computed, waits, self.costs, zeros, zeros)
        parts = (
            WindowReport(*place, *ranks, 1.0, 1.0, 1 / self._windows, ()),
            WindowCauses(zeros, 0.0, "list", (), False, False, "", 0.0, None),
        )
        given = [{field.name: facts.pop(field.name) for field in fields(part) if field.name in facts} for part in parts]
        assert not facts
        self.records.window(*(replace(part, **own) for part, own in zip(parts, given, strict=True)))
