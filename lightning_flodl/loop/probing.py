"""Times a loop of the user's own under `flodl-lightning probe`, and then ends the process."""

import math
import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from statistics import median_low

from torch import nn

from ..core.probe.findings import Work
from ..core.probe.loss import UNKNOWN, Loss
from ..core.probe.trial import Trial
from ..engine.lifecycle.job import Job
from ..engine.lifecycle.session import Session
from ..engine.loaders.leased import LeasedSources
from ..engine.model.model import CohortModel
from ..engine.probe import measuring
from ..engine.probe.measuring import Measured, Measuring
from .span import Span
from .training import Training

_NO_VERDICT = Loss(UNKNOWN, "the step of a loop of your own cannot be run on other batches")


def prepare(measures: Measuring, module: nn.Module) -> None:
    measures.measure_links(module)
    if not measures.is_averaged:
        measures.keep_out_of_average(module)


def timed(
    spans: Iterator[Span], training: Training, model: CohortModel, measures: Measuring, session: Session, job: Job
) -> Generator[Span, None, None]:
    """Yield one span with the batches of all `spans`. The code after a span may write files, so it never runs."""
    trial = Trial(session.cohort.member)
    loading = [0.0]
    training.stepping.listeners.append(lambda report: trial.add(report, time.monotonic()))

    def batches(first: Span) -> Iterator[object]:
        span: Span | None = first
        while span is not None:
            for batch in span:
                yield batch
                loading.append(training.data.source.fetch_seconds)
                training.stepping.wants_stop |= trial.is_over(time.monotonic(), model.steps)
            trial.stopped()
            span = next(spans, None)
        own = Measured(measures.own_rank(), trial.timed(), median_low(loading), training.data.dealing.sign)
        findings = measures.findings(own, trial, _work(training), model)
        accumulate = training.request.accumulate
        batch_size = training.data.loader.batch_size
        samples = batch_size and batch_size * accumulate
        measures.send(replace(findings, step_samples=samples, accumulate=accumulate, loss=_NO_VERDICT))
        with job.ending():
            pass
        measuring.end(session)

    for first in spans:
        yield Span(training, batches(first))


def _work(training: Training) -> Work:
    request = training.request
    source = training.data.source
    return Work(
        epoch_steps=training.extent.steps,
        epochs=request.epochs,
        ticks=request.max_steps,
        periods=() if request.every == math.inf else (int(request.every),),
        sources=source.sources if isinstance(source, LeasedSources) else None,
    )
