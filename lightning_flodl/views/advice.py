"""Says what limited a `fit`, and what to change. It names no setting that is in force."""

from ..core.options import Settings
from .figures import throughput
from .history import Call
from .slices import CHECKPOINT, EPOCH, OTHER, Slice, merged

# A rank whose speed is below this share of the mean adds less than averaging with it tends to cost.
WORTH_KEEPING = 0.1
# Something limits the run if it costs the first share of the time, or costs most where the second is lost in all.
NOTICEABLE = 0.1
WASTEFUL = 0.2
# Below this speedup, the fastest rank alone would do better.
LOSING = 0.97
# For so long after a change of ranks, one pause could pass for a limit.
SETTLING_SECONDS = 30.0
_TOO_FEW = "Too few windows have ended to tell what limits the run."
_SLICES = 'use Pacing(deal="samples"), if `flodl-lightning probe` finds that it fits the script'
_SMALLER_WIRE = {"int4": "", "int8": 'wire_dtype="int4"'}


def _either(*fixes: str) -> str:
    return ", or ".join(filter(None, fixes))


def _losses(span: Slice) -> dict[str, float]:
    """The cohort's seconds by what they were lost to. The wait before a stop belongs to what it stopped for."""
    lost = span.lost.copy()
    pauses = span.pauses.copy()
    stopped_for = {each: pauses[each] for each in ("validation", CHECKPOINT) if pauses[each]}
    waited = lost.pop("stops", 0.0) if stopped_for else 0.0
    lost |= {each: seconds * (1 + waited / sum(stopped_for.values())) for each, seconds in stopped_for.items()}
    lost["epochs"] += pauses[EPOCH]
    lost["stops"] += pauses[OTHER]
    larger = "link" if lost["link"] > lost["fold"] else "fold"
    lost[larger] = lost.pop("link") + lost.pop("fold")
    return lost


class _Adviser:
    """Finds what cost the most time in a `span` of a call, and words the advice on it.

    A record with no settings gets no advice on settings.
    """

    def __init__(self, call: Call, span: Slice) -> None:
        self._call = call
        self._span = span
        self._settings = call.settings
        works = self._works = merged(call.slices).by_member()
        self._speeds = {member: works[member].speed for member in call.cohort if works[member].speed}
        self._slowest = min(self._speeds, key=self._speeds.__getitem__, default=call.cohort[0])

    def advise(self, *, settling: bool) -> str:
        lost = _losses(self._span)
        span = self._span
        seconds = span.timed_seconds + sum(span.pauses.values())
        cause = max(lost, key=lost.__getitem__)
        wasted = sum(lost.values()) / seconds
        limited = lost[cause] / seconds >= NOTICEABLE or wasted >= WASTEFUL
        speed = self._speeds.get(self._slowest, 0.0)
        total = sum(self._speeds.values())
        weak = 0 < speed * len(self._speeds) < WORTH_KEEPING * total and self._call.last.get("data") != "streams"
        if weak and (not limited or cause in ("rank", "epochs", "stops")):
            return (
                f"{self._name(self._slowest, 'Rank')} has only {speed / total:.1%} of the ranks' speed: leave it out."
            )
        if limited:
            return _TOO_FEW if settling else self._of(cause, f"{lost[cause] / seconds:.0%}")
        if len(span.by_member()) == 1:
            return "One rank does all the work, so its speed is the limit: add a rank to go faster."
        used = f"{1 - wasted:.0%} of the ranks' speed in use"
        return f"Compute limits the run, with {used}: more or faster ranks would help most."

    def _of(self, cause: str, share: str) -> str:
        match cause:
            case "loading":
                starved = max(self._call.cohort, key=lambda member: self._works[member].loading)
                said = f"Loading data limits the run, at {share} of its time and most on {self._name(starved)}"
                fix = "give the DataLoader more workers, or make a sample cheaper to load"
            case "dry" if self._call.last["data"] == "shards":
                said = f"The data limit the run: ranks that have no source left idle for {share} of its time"
                fix = "split the data into more and smaller sources"
            case "dry":
                said = f"The data limit the run: each rank has its own stream, so fast ones idle {share} of the time"
                fix = "have the data dealt by speed, with `Shards` or a dataset with indices"
            case "epochs":
                said = f"Short epochs limit the run: their starts and ends cost {share} of its time"
                fix = "put more steps into an epoch, or do less in the hooks and loaders that begin and end one"
            case "validation":
                said = f"Validation limits the run, at {share} of its time"
                fix = "validate less often, or on fewer batches"
                if self._settings and self._settings.pacing.share_evaluation is False and not self._settings.sync:
                    fix += ", or let it be shared out by speed"
            case "checkpoint":
                said = f"Checkpoints limit the run, at {share} of its time"
                fix = "save less often, or to a faster disk"
            case "stops":
                said = f"Stops between windows limit the run, at {share} of its time"
                fix = "have hooks stop the ranks less often" if self._settings else "validate and save less often"
            case "link":
                said = f"The link between the hosts limits the run: averaging costs {share} of its time"
                fix = _either(self._send_less(), *self._average_less()) or "use a faster link, or fewer hosts"
            case "fold":
                said = f"Folding the ranks' models into one limits the run, at {share} of its time"
                fix = _either(*self._average_less()) or "use a larger batch, or train fewer parameters"
            case _:
                said = f"Waiting for {self._name(self._slowest)} costs {share} of the run's time"
                if sign := self._call.last.get("sign"):
                    said += f", since every rank takes DDP's steps: {sign}"
                fix = self._wait_less() or "give it a faster and steadier device, or do without it"
        return f"{said}. {fix[0].upper()}{fix[1:]}."

    def _name(self, member: int, word: str = "rank") -> str:
        return f"{word} {self._call.members[member].rank} on {self._call.members[member].host}"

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


def advise(call: Call, *, running: bool = False) -> str:
    """The advice on a whole fit, or on the ranks that a `running` one has now. Empty for a call that does not train."""
    if call.kind not in ("", "fit"):
        return ""
    if not call.last:
        return "No window was completed." if call.is_over else "No window has ended yet."
    span = merged(call.settled[-1:] if running else call.settled)
    if not span.timed_seconds:
        return _TOO_FEW
    if not span.timed_steps:
        return "No rank has finished a step lately: check the data loader."
    speedup = throughput(span).speedup or 1.0
    losing = " As it is, the fastest rank alone would be faster." if speedup < LOSING and len(call.cohort) > 1 else ""
    settling = running and call.cohort_since > 0 and call.end - call.cohort_since < SETTLING_SECONDS
    return _Adviser(call, span).advise(settling=settling) + losing
