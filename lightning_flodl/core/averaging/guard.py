"""Backs extrapolation off while the loss or the ranks' divergence says that it hurts."""

import math
from collections import deque

# How far one step carries a rank from the others, as a share of the model's norm. At a sound learning rate it is
# below 0.018. Where extrapolation lost to plain averaging it was above 0.03.
SCATTER_SOUND = 0.022
SCATTER_HARMFUL = 0.03
# The loss has risen if this many windows in a row end this many of its usual changes above its usual level.
RISEN_WINDOWS = 3
RISEN_BY = 4.0
_RECOVERY = 0.02
_SMOOTHING = 0.1
_SETTLED = 10


class Guard:
    """Watches the loss and the ranks' divergence, and says how much of the extrapolation to withhold.

    `backed_off` is the share of the momentum and of the flattening that is withheld, and `cause` says why.
    """

    def __init__(self) -> None:
        self.backed_off = 0.0
        self.cause = ""
        self._scatter = 0.0
        self._for_loss = 0.0
        self._level = 0.0
        self._change = 0.0
        self._recent: deque[float] = deque(maxlen=RISEN_WINDOWS)
        self._seen = 0

    def observe(self, scatter: float, loss: float | None) -> None:
        self._scatter += _SMOOTHING * (min(scatter, 2 * SCATTER_HARMFUL) - self._scatter)
        for_scatter = (self._scatter - SCATTER_SOUND) / (SCATTER_HARMFUL - SCATTER_SOUND)
        risen = loss is not None and math.isfinite(loss) and self._has_risen(loss)
        self._for_loss = 1.0 if risen else max(0.0, self._for_loss - _RECOVERY)
        self.backed_off = min(1.0, max(for_scatter, self._for_loss))
        self.cause = "the loss has risen" if self._for_loss > max(0.0, for_scatter) else "the ranks drift far apart"

    def _has_risen(self, loss: float) -> bool:
        """Record this loss, and say whether the latest windows all lie well above the level of those before them."""
        if len(self._recent) == RISEN_WINDOWS:
            self._seen += 1
            weight = max(_SMOOTHING / 2, 1 / self._seen)
            self._level += weight * (self._recent[0] - self._level)
            self._change += weight * (abs(self._recent[1] - self._recent[0]) - self._change)
        self._recent.append(loss)
        return self._seen >= _SETTLED and min(self._recent) > self._level + RISEN_BY * self._change
