"""Steers one rank through the windows of a segment, as a state machine: events in, instructions out, no waiting.

    PLANNED -> STEPPING -> SNAPPED -> (AHEAD ->) WAITING -> AVERAGED -> STEPPING, or ENDED

A real rank and the simulator both drive it. They say `Ready` whenever the rank is free, and `Stepped` right after its
optimizer's step, and pass on each `Commit`. The average usually follows a window's last batch, hooks and all. In
lockstep, and before an aligned stop, it comes right after the step, so that `on_train_batch_end` sees what DDP's sees.
"""

from enum import Enum

from ..pacing.slices import SlicedStep
from ..pacing.sources import Leased
from ..protocol.messages import Begin, Close, Commit, Outcome, Plan, Struct, WindowEnd
from .phase import Phase

State = Enum("State", "PLANNED STEPPING SNAPPED AHEAD WAITING AVERAGED ENDED")
# LOAD the average, MERGE it under the steps taken ahead, KEEP a model that is it already, or RESTART after a rejection.
How = Enum("How", "LOAD MERGE KEEP RESTART")


class Ready(Struct, kw_only=True):
    """Tells the window that the rank is free for its next instruction, and how things stand with it.

    `busy` is the seconds spent in steps since the last snapshot, and `closed` the last order to close a window. With
    `pause`, the rank wants a pause soon. It is `stopping` if the script has asked for no further step.
    """

    busy: float = 0.0
    closed: Close | None = None
    pause: bool = False
    stopping: bool = False
    skip: bool = False
    exhausted: bool = False
    calls_collectives: bool = False


class Stepped(Struct):
    """Tells the window that the optimizer has just stepped, and whether the rank's data are `exhausted`."""

    exhausted: bool = False


class Lease(Struct):
    """Tells the rank which data its next steps are to use."""

    positions: tuple[int, ...]
    sources: Leased | None = None
    slices: tuple[SlicedStep, ...] = ()
    grain: int = 0


class Step(Struct):
    """Tells the rank to step on its lease's next position.

    The clock will then be at `tick`, and `left` steps later at `end`.
    """

    tick: int
    left: int
    end: int


class Show(Struct):
    """Tells the rank to move its clock, which its step counters follow, to this `tick`.

    The clock goes back only if `is_exact`, which is for a rank that takes steps again.
    """

    tick: int
    is_exact: bool = False


class Snapshot(Struct):
    """Tells the rank to copy its model for the average, after so many `steps`."""

    steps: int


class Adopt(Struct):
    """Tells the rank to take in a committed average, and `how`."""

    commit: Commit
    how: How
    outcome: Outcome


Event = Ready | Stepped | Commit
# A WindowEnd is to be handed in, and an Outcome ends the segment.
Instruction = Lease | Step | Show | Snapshot | WindowEnd | Adopt | Outcome


class Window:
    """Decides for one rank when to step, when to hand in its model, and how to take in the average.

    One object serves all windows of a segment. `sized` data have a known length. `steps` counts from the last snapshot.
    """

    def __init__(self, begin: Begin, plan: Plan, member: int, *, sized: bool) -> None:
        self.state = State.PLANNED
        self.plan = plan
        self.steps = 0
        self.averaged_early = False
        self._ticks = begin.ticks
        self._needs = begin.needs
        self._member = member
        self._sized = sized
        self._tick = self._next_tick = begin.ticks.tick
        self._handed_in = 0
        self._following: Plan | Outcome = plan

    @property
    def phase(self) -> Phase:
        after = self._following
        if self.state is State.ENDED:
            return Phase.TOGETHER
        if self.plan.terms.lockstep:
            return Phase.LOCKSTEP
        settled = self.averaged_early and isinstance(after, Outcome) and all(after.report.steps)
        return Phase.TOGETHER if settled else Phase.WINDOW

    def handle(self, event: Event) -> list[Instruction]:
        match self.state, event:
            case State.STEPPING, Ready() as ready:
                return self._next_step() if self._goes_on(ready) else [self._snapshot()]
            case State.STEPPING | State.AHEAD, Stepped(exhausted):
                return [self._count_step(exhausted)]
            case State.PLANNED | State.AVERAGED, Ready():
                return self._open(self._following)
            case State.SNAPPED, Ready() as ready:
                return [self._hand_in(ready)]
            case State.AHEAD, Ready() as ready:
                if self.steps < self.plan.ahead and not self._held(ready):
                    return self._next_step()
                self.state = State.WAITING
                return []
            case State.AHEAD | State.WAITING, Commit(outcome=Outcome() as outcome) as commit:
                return [self._adopt(commit, outcome), self._show(outcome.tick)]
        raise RuntimeError(f"A window in the state {self.state.name} does not accept {event}.")

    def _open(self, following: Plan | Outcome) -> list[Instruction]:
        if isinstance(following, Outcome):
            self.state = State.ENDED
            return [following] if self.plan.own_tick is None else [Show(following.tick, is_exact=True), following]
        self.state = State.STEPPING
        self.plan = following
        self._handed_in = 0
        lease = Lease(following.lease[self.steps :], following.sources, following.slices[self.steps :], following.grain)
        if following.own_tick is None:
            return [lease]
        self._tick = int(min(following.own_tick + self.steps, self._ticks.stop))
        return [Show(self._tick, is_exact=True), lease]

    def _goes_on(self, ready: Ready) -> bool:
        terms = self.plan.terms
        if self.steps >= self.plan.steps or ready.exhausted or ready.skip:
            return False
        # In lockstep the others take their step, so a pause that can wait comes after this rank's too.
        if terms.whole or (terms.lockstep and (ready.calls_collectives or not ready.stopping)):
            return True
        # It stops at the end of a step that is nearest to the window's.
        late = self.steps and (0 < terms.seconds < ready.busy * (1 + 0.5 / self.steps) or self._is_closed(ready))
        return not (terms.closing or ready.pause or late)

    def _is_closed(self, ready: Ready) -> bool:
        closed = ready.closed
        return closed is not None and closed.window == self.plan.terms.window and self._tick >= closed.tick

    def _held(self, ready: Ready) -> bool:
        return ready.exhausted or ready.pause or self._is_closed(ready)

    def _next_step(self) -> list[Instruction]:
        """A step beyond the clock's end is its last step over again."""
        own_tick = self.plan.own_tick
        stop = self._ticks.stop
        is_beyond = own_tick is not None and own_tick + self._handed_in + self.steps >= stop
        return [Show(int(stop) - 1, is_exact=True), self._step()] if is_beyond else [self._step()]

    def _step(self) -> Step:
        """The clock shows where the cohort will be when this step is done, if all ranks keep their pace."""
        terms = self.plan.terms
        ticks = self._ticks
        done = self._handed_in + self.steps + 1
        if self.plan.own_tick is not None:
            self._next_tick = int(min(self.plan.own_tick + done, ticks.stop))
            return Step(self._next_tick, 0, 0)
        # The other streams may end at any moment, and the clock could not take back what they never stepped.
        sure = self._sized or terms.lockstep
        position = terms.start + (terms.total * done // max(1, self.plan.steps) if sure else done)
        # An aligned step shows once: as the last of its segment, and never again in the next.
        tick = min(max(position // ticks.nominal, ticks.tick + self._needs.aligned), ticks.stop - 1)
        self._next_tick = int(ticks.stop if sure and terms.final and done >= self.plan.steps else tick)
        end = ticks.stop if terms.final else min((terms.start + terms.total) // ticks.nominal, ticks.stop - 1)
        planned = sure and done <= self.plan.steps
        return Step(self._next_tick, max(0, self.plan.steps - done), int(end) if planned else 0)

    def _count_step(self, exhausted: bool) -> Instruction:
        self.steps += 1
        early = self._needs.lockstep or (self._needs.aligned and self.plan.terms.final)
        if early and (self.steps >= self.plan.steps or exhausted):
            self.averaged_early = True
            return self._snapshot()
        return self._show(self._next_tick)

    def _show(self, tick: int) -> Show:
        self._tick = max(self._tick, tick)
        return Show(tick)

    def _snapshot(self) -> Snapshot:
        self.state = State.SNAPPED
        self._handed_in = self.steps
        self.steps = 0
        return Snapshot(self._handed_in)

    def _hand_in(self, ready: Ready) -> WindowEnd:
        blocking = not self.plan.ahead or not self._handed_in or self._held(ready)
        self.state = State.WAITING if blocking else State.AHEAD
        return WindowEnd(
            window=self.plan.terms.window,
            steps=self._handed_in,
            tick=self._tick,
            blocking=blocking,
            pause=ready.pause,
            skip=ready.skip,
            exhausted=ready.exhausted,
            calls_collectives=ready.calls_collectives,
        )

    def _adopt(self, commit: Commit, outcome: Outcome) -> Adopt:
        report = outcome.report
        self.state = State.AVERAGED
        self._following = commit.plans[self._member] or outcome
        if report.members.index(self._member) in report.rejected:
            self.steps = 0
            return Adopt(commit, How.RESTART, outcome)
        alone = len(report.steps) == 1 and report.steps[0]
        return Adopt(commit, How.KEEP if alone else How.MERGE if self.steps else How.LOAD, outcome)
