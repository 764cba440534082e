"""Collects what a probe finds out about the ranks and their links, and sends the findings to the launcher."""

import json
import sys
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import nn

from ...core.averaging.layout import TRAINED, lay_out
from ...core.options import Pacing, Settings
from ...core.probe import costs
from ...core.probe.findings import NAME, Findings, Link, Rank, Work
from ...core.probe.trial import Timed, Trial, step_seconds
from ...core.training.phase import Phase
from ...rank import gauges
from ...rank.cohort import Record
from ...rank.frozen import candidates
from ...rank.tensors import IGNORED, describe
from ..checkpoint import copies
from ..lifecycle.session import Session
from ..model.model import CohortModel
from . import links, process
from .scratch import scratch

# A model that takes longer to cross the links stays with its rank, and its reduce is reckoned instead.
MOST_CROSSING = 1.0
# With its member's number, the keys in the store of a rank whose device has failed before the ranks met, and of why a
# rank has given up later.
_REFUSED = "probe refused "
FAILURE = "probe failure "


class Measured(Record):
    """What a rank reports of itself in a probe: its device and, once the fit is over, its timings."""

    rank: Rank
    timed: Timed
    loading_seconds: float = 0.0
    sign: str = ""
    obstacle: str = ""


def settings_for(given: Settings) -> Settings:
    """The script's settings, as a probe runs it. Tuned windows start at one step, so the first figures come soon."""
    resilience = replace(given.resilience, save_path=None, min_ranks=1, max_failures=None, allow_data_loss=True)
    # Slices would hide the time of the script's own batch. Equal steps keep the same counters.
    pacing = Pacing(deal="equal" if given.slices else given.pacing.deal)
    return replace(given, pacing=pacing, resilience=resilience)


def begin(session: Session) -> None:
    """Have the session closed when the probe ends the process. A rank that has come too late is ended now."""
    process.closers.append(session.close)
    if session.cohort.joining:
        print("flodl: the probe has begun without this rank. Have it wait, with --min-ranks.", file=sys.stderr)
        process.end(0)


def end(session: Session) -> None:
    if not (session.local or session.slot):
        print("flodl: this host has been measured. The answer is on the launcher's.", file=sys.stderr)
    process.end(0)


class Measuring:
    """Measures one rank's device and its host's link, and puts all ranks' results together.

    `given` are the script's own settings. The model `is_averaged` in the probe unless the links are too slow for that.
    """

    def __init__(self, session: Session, given: Settings, device: torch.device) -> None:
        self.given = given
        self.is_averaged = True
        self._session = session
        self._cohort = session.cohort
        self._device = device
        self._roster: dict[int, Rank] = {}
        self._links: tuple[Link, ...] = ()
        self._ignored: list[str] = []

    def refuse_device(self, error: Exception) -> None:
        member = self._cohort.member
        refused = replace(self._seated(member), device=str(self._device), failure=str(error).rstrip("."))
        self._cohort.link.store("set", f"{_REFUSED}{member}", json.dumps(asdict(refused)).encode())

    def introduce_ranks(self) -> None:
        """Learn each rank's device, so that a rank which is lost later can still be named."""
        self._roster = self._cohort.exchange("the devices", self.own_rank())

    def measure_links(self, module: nn.Module) -> None:
        self._links = links.measure(self._cohort, local=self._session.local)
        whole = lay_out(describe(module, None), momentum=False).model_bytes
        self.is_averaged = costs.crossing(self._links, whole) <= MOST_CROSSING

    def keep_out_of_average(self, module: nn.Module) -> None:
        self._ignored = list(getattr(module, IGNORED, ()))
        tensors = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
        setattr(module, IGNORED, [name for name, _ in tensors])

    def take_back_into_average(self, module: nn.Module) -> None:
        setattr(module, IGNORED, self._ignored)

    def own_rank(self) -> Rank:
        gauge = gauges.read(self._device)
        return replace(
            self._seated(self._cohort.member),
            device=str(self._device),
            name=gauge.name,
            peak_bytes=gauge.peak,
            capacity_bytes=gauge.capacity,
        )

    def findings(self, own: Measured, trial: Trial, work: Work, model: CohortModel) -> Findings:
        """Meet the other ranks, and return what all have measured. The driver adds the size of a step."""
        ranks = self._cohort.exchange("the timings", own, regroup=True)
        seconds = step_seconds({member: each.timed for member, each in ranks.items()})
        members = self._session.seat.view.members
        return Findings(
            settings=self.given,
            ranks=tuple(self._outcome(member, ranks.get(member), seconds.get(member)) for member in members),
            links=self._links,
            work=work,
            overheads=trial.overheads(averaged=self.is_averaged),
            model_bytes=self._model_bytes(model),
            collectives=Phase.LOCKSTEP in self._cohort.noted,
            sign=next((each.sign for each in ranks.values() if each.sign), ""),
            obstacle=next((each.obstacle for each in ranks.values() if each.obstacle), ""),
        )

    def send(self, findings: Findings) -> None:
        if self._cohort.leads:
            path = Path(scratch()) / NAME
            path.write_text(json.dumps(asdict(findings)))
            copies.send(self._cohort.link, path)

    def _seated(self, member: int) -> Rank:
        """What is known of a rank before it has said anything."""
        view = self._session.seat.view
        rank = view.members.index(member)
        return Rank(rank=rank, host=view.hosts[rank], device="unknown", name="not measured")

    def _outcome(self, member: int, ended: Measured | None, seconds: float | None) -> Rank:
        if ended is not None and seconds is not None:
            return replace(
                ended.rank, step_seconds=seconds, timed=ended.timed.steps, loading_seconds=ended.loading_seconds
            )
        if ended is not None:
            return replace(ended.rank, failure="the fit is too short to give it a step")
        if refused := self._cohort.link.store("get", f"{_REFUSED}{member}"):
            return Rank.from_dict(json.loads(refused))
        failure = self._cohort.link.store("get", f"{FAILURE}{member}") or b"it was lost during the probe"
        known = self._roster.get(member) or self._seated(member)
        return replace(known, peak_bytes=0, failure=failure.decode())

    def _model_bytes(self, model: CohortModel) -> int:
        """How many bytes of the model a reduce carries."""
        if self.is_averaged:
            return model.reducer.layout.model_bytes
        module = model.module
        self.take_back_into_average(module)
        groups = (group for optimizer in model.optimizers() for group in optimizer.param_groups)
        specs = describe(module, {id(each) for group in groups for each in group["params"]})
        frozen = candidates(module)
        return lay_out([s for s in specs if s.kind == TRAINED or s.name not in frozen], momentum=False).model_bytes
