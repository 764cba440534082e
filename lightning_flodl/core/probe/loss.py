"""Names the kinds of loss a script may have. Only a mean stays the same under `micro_batch` and `deal="samples"`."""

from collections.abc import Iterable
from dataclasses import dataclass

MEAN = "mean"
TOKEN_MEAN = "token mean"
SUM = "sum"
OTHER = "other"
UNKNOWN = "unknown"


@dataclass(frozen=True)
class Loss:
    """Says what kind of loss the probe has found, such as a mean or a sum over the batch.

    The `evidence` is a clause that says what was measured, or why nothing could be.
    """

    kind: str = UNKNOWN
    evidence: str = "it did not look"

    @property
    def is_mean(self) -> bool:
        return self.kind in (MEAN, TOKEN_MEAN)

    @property
    def is_no_mean(self) -> bool:
        return self.kind in (SUM, OTHER)


def agreed(seen: Iterable[Loss]) -> Loss:
    """Combine what the ranks have seen, each on its own samples. One case against a mean outweighs all for it."""
    order = (OTHER, SUM, TOKEN_MEAN, MEAN, UNKNOWN)
    return min(seen, key=lambda loss: order.index(loss.kind), default=Loss())
