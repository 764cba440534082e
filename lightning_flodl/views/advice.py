"""Says what limited a `fit`, and what to change.

Every number that it quotes is one of the call's `Figures`, so it cannot contradict the table above it. It names no
setting that is in force.
"""

from ..core.options import Settings
from .figures import Figures, Live, RankFigures, figures, steady_time
from .history import Call
from .slices import CHECKPOINT, EPOCH, OTHER, VALIDATION, Slice
from .text import percent, shares

# A rank whose speed is below this share of the mean adds less than averaging with it tends to cost.
WORTH_KEEPING = 0.1
# An activity is worth advice if it costs this share of the time.
NOTICEABLE = 0.1
# Compute is called the limit if it has this share of the time.
EFFICIENT = 0.8
# Below this speedup, the fastest rank alone would do better.
LOSING = 0.97
# A verdict needs this much steady training, since the first windows are short and their steps are slow. A fit that
# is still running needs more, since what comes next may overturn it.
LEAST_WINDOWS = 3
LEAST_SECONDS = 10.0
LEAST_SECONDS_RUNNING = 30.0
# A pause that has more than this share of its kind's time is one of only one or two.
_MOST_OF_FEW = 0.4
_TOO_EARLY = "It is too early to tell what limits the run."
_TOO_SHORT = "The fit trained too briefly to tell what limited it."
_SLICES = 'use Pacing(deal="samples"), if each loss of the script is a mean over samples'
_SMALLER_WIRE = {"int4": "", "int8": 'wire_dtype="int4"'}


def _either(*fixes: str) -> str:
    return ", or ".join(filter(None, fixes))


def _name(rank: RankFigures) -> str:
    return f"the lost rank on {rank['host']}" if rank["rank"] is None else f"rank {rank['rank']} on {rank['host']}"


def _sentence(words: str) -> str:
    return f"{words[0].upper()}{words[1:]}."


class _Adviser:
    """Finds what cost the most time in the steady `span` of a call, and words the advice on it.

    A record with no settings gets no advice on settings.
    """

    def __init__(self, call: Call, shown: Figures, span: Slice) -> None:
        self._call = call
        self._span = span
        self._settings = call.settings
        # The shares are rounded as the table rounds them, so that both agree at a threshold too.
        self._shares = {activity: round(100 * share) / 100 for activity, share in shares(shown["steady_activities"])}
        # Only ranks that took part in the time that the figures cover have a share.
        measured = [rank for rank in shown["ranks"] if rank["steps_per_second"] and rank["share"] is not None]
        self._ranks = measured or shown["ranks"]
        self._slowest = min(self._ranks, key=lambda rank: rank["steps_per_second"] or 0.0)
        costs = [activity for activity in self._shares if activity != "compute"]
        self._largest = costs[0] if costs else ""
        self._is_noticeable = self._shares.get(self._largest, 0.0) >= NOTICEABLE

    def advise(self, *, is_running: bool) -> str:
        """The advice, or an empty text if it is too early for any."""
        compute = self._shares.get("compute", 0.0)
        speeds = [rank["steps_per_second"] or 0.0 for rank in self._ranks]
        is_weak = min(speeds) * len(speeds) < WORTH_KEEPING * sum(speeds) and self._call.last.get("data") != "streams"
        if is_weak and (not self._is_noticeable or self._cause() in ("rank", EPOCH, OTHER)):
            speed = f"{min(speeds) / sum(speeds):.1%}"
            return _sentence(f"{_name(self._slowest)} has only {speed} of the ranks' speed: leave it out")
        on_cost = ""
        if self._is_noticeable and not (is_running and self._rests_on_one_pause()):
            on_cost = self._of(self._cause(), percent(self._shares[self._largest]))
        if compute >= EFFICIENT:
            return f"{self._on_compute(percent(compute))} {on_cost}".rstrip()
        if self._is_noticeable:
            return on_cost
        return f"Compute has {percent(compute)} of the run's time, and no single other cost is worth a change."

    def _on_compute(self, share: str) -> str:
        if len(self._span.by_member()) == 1:
            return "One rank does all the work, so its speed is the limit: add a rank to go faster."
        return f"Compute limits the run, with {share} of the ranks' speed in use: more or faster ranks would help most."

    def _rests_on_one_pause(self) -> bool:
        """Whether the largest cost is noticeable only because of one long pause, which may prove to be rare."""
        costs = self._span.costs()
        cost = costs[self._largest]
        longest = self._span.longest.get(self._largest, 0.0)
        is_one_of_few = longest > _MOST_OF_FEW * self._span.pauses.get(self._largest, 0.0)
        return is_one_of_few and cost - longest < NOTICEABLE * (sum(costs.values()) - longest)

    def _cause(self) -> str:
        """The largest cost, or for one that can have two causes, the larger of those."""
        causes = {"averaging": ("fold", "link"), "waiting": ("rank", "dry")}.get(self._largest, (self._largest,))
        return max(causes, key=lambda cause: self._span.lost.get(cause, 0.0))

    def _most_starved(self) -> str:
        works = self._span.by_member()
        present = [member for member in works if member in self._call.cohort] or list(works)
        member = self._call.members[max(present, key=lambda member: works[member].loading)]
        return f"rank {member.rank} on {member.host}"

    def _of(self, cause: str, share: str) -> str:
        cost = f"{share} of the run's time"
        if cause == "loading":
            said = f"Loading data costs {cost}, most of all on {self._most_starved()}"
            fix = "give the DataLoader more workers, or make a sample cheaper to load"
        elif cause == "dry" and self._call.last["data"] == "shards":
            said = f"Waiting costs {cost}, since ranks have no source of data left"
            fix = "split the data into more and smaller sources"
        elif cause == "dry":
            said = f"Waiting costs {cost}, since each rank has its own stream and the fast ones run out"
            fix = "have the data dealt by speed, with `Shards` or a dataset with indices"
        elif cause == EPOCH:
            said = f"Epoch changes cost {cost}"
            fix = "put more steps into an epoch, or do less in the hooks and loaders that begin and end one"
        elif cause == VALIDATION:
            said = f"Validation costs {cost}"
            fix = "validate less often, or on fewer batches"
            if self._settings and self._settings.pacing.share_evaluation is False and not self._settings.sync:
                fix += ", or let it be shared out by speed"
        elif cause == CHECKPOINT:
            said = f"Checkpoints cost {cost}"
            fix = "save less often, or to a faster disk"
        elif cause == "link":
            said = f"Averaging costs {cost}, mostly on the link between the hosts"
            fix = _either(self._send_less(), *self._average_less()) or "use a faster link, or fewer hosts"
        elif cause == "fold":
            said = f"Averaging costs {cost}, mostly in adding up the ranks' models"
            fix = _either(*self._average_less()) or "use a larger batch, or train fewer parameters"
        elif cause == "rank":
            said = f"Waiting for {_name(self._slowest)} costs {cost}"
            if sign := self._call.last.get("sign"):
                said += f", since every rank takes DDP's steps: {sign}"
            fix = self._wait_less() or "give it a faster and steadier device, or do without it"
        else:
            said = f"Other stops between windows cost {cost}"
            fix = "have hooks stop the ranks less often" if self._settings else "validate and save less often"
        return f"{said}. {_sentence(fix)}"

    def _windowed(self, settings: Settings) -> str:
        """The advice to leave a sync mode. It is empty if steps make collective calls, which need the lockstep."""
        return "" if self._call.last["collectives"] else f'use mode="{settings.mode.replace("sync", "cadence")}"'

    def _deal_batches(self, settings: Settings) -> str:
        """How to get from equal steps to more steps on a faster rank."""
        if settings.sync:
            windowed = self._windowed(settings)
            return f'{windowed} with Pacing(deal="auto")' if windowed and settings.pacing.deal == "equal" else windowed
        if self._call.last["lockstep"]:
            return ""
        return 'use Pacing(deal="batches") if the script is right without equal steps'

    def _send_less(self) -> str:
        if (settings := self._settings) is None:
            return "send fewer bytes in each average"
        smaller = _SMALLER_WIRE.get(settings.averaging.wire_dtype, 'wire_dtype="int8" or "int4"')
        if settings.nccl:
            return f'use mode="{settings.mode.replace("nccl", "cpu")}" with {smaller}'
        return smaller and f"use {smaller}"

    def _average_less(self) -> list[str]:
        if (settings := self._settings) is None:
            return ["average less often"]
        if settings.sync:
            return [self._windowed(settings)]
        # Neither a longer window nor an overlap helps with an average for which all ranks stand still.
        if 2 * self._span.cut > self._span.windows:
            return ["put more steps between one stop and the next, such as an epoch's end"]
        pacing = settings.pacing
        fixes = []
        if pacing.window is not None:
            fixes.append("let the tuner choose how long windows are")
        elif self._call.last["window_size"] >= pacing.max_window:
            fixes.append("allow longer windows")
        return [*fixes, "" if settings.asynchronous else 'use mode="cpu_async", in which ranks step on meanwhile']

    def _wait_less(self) -> str:
        if (settings := self._settings) is None:
            return ""
        pacing = settings.pacing
        if self._call.deal == "equal":
            return _either(_SLICES if self._call.last.get("data") == "list" else "", self._deal_batches(settings))
        if settings.slices:
            return "let the measured speeds set the shares" if pacing.ratios else ""
        return _either(
            "let the measured speeds set the shares" if pacing.ratios else "",
            "let the faster ranks lead by more steps" if pacing.max_batch_diff is not None else "",
            "let the tuner choose how long windows are" if pacing.window is not None else "",
        )


def advise(call: Call, live: Live | None = None) -> str:
    """The advice on a whole fit, or on the ranks that a `live` one has now. Empty for a call that does not train."""
    if call.kind not in ("", "fit"):
        return ""
    if not call.last:
        return "No window was completed." if call.is_over else "No window has ended yet."
    # Once a call is over its ranks exit, and the advice is on those that it had.
    live = None if call.is_over else live
    shown = figures(call, live)
    span = steady_time(call, live)
    seconds = sum(shown["steady_activities"].values())
    if span.windows < LEAST_WINDOWS or seconds < (LEAST_SECONDS_RUNNING if live else LEAST_SECONDS):
        return _TOO_EARLY if live else _TOO_SHORT
    if not span.timed_steps or not shown["steps_per_second"]:
        return "No rank has finished a step lately: check the data loader."
    if not (advice := _Adviser(call, shown, span).advise(is_running=live is not None)):
        return _TOO_EARLY
    is_losing = (shown["speedup"] or 1.0) < LOSING and len(call.cohort) > 1
    return advice + (" As it is, the fastest rank alone would be faster." if is_losing else "")
