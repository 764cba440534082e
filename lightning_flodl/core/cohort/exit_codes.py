"""The exit codes of `launch` and `join`, which tell a loop around them what to do next."""

from ..errors import RunAborted, RunStopped

FINISHED = 0
FAULT = 1
STOPPED = 3
CUT_SHORT = 75
INTERRUPTED = 130
TERMINATED = 143

# The reasons of a stop that a person or a scheduler has asked for.
ASKED = {
    "stop": STOPPED,
    "sigint": INTERRUPTED,
    **dict.fromkeys(("sigterm", "sighup", "sigusr1", "requeue", "left"), TERMINATED),
}
# Machines have gone or stood still. Any other reason lies in the script, its data or its options.
_OF_MACHINES = {
    *("agent", "all_lost", "collective", "coordinator", "data_loss", "failure", "late"),
    *("max_failures", "min_ranks", "script", "stall"),
}


def of_reason(reason: str) -> int:
    """Return the exit code of a run that has ended early with this `RunAborted.reason`."""
    return ASKED.get(reason, CUT_SHORT if reason in _OF_MACHINES else FAULT)


def error_for(message: str, reason: str, checkpoint: str | None = None) -> RunAborted:
    """What a Trainer call raises when the run has ended early."""
    if reason not in ASKED:
        return RunAborted(message, reason, checkpoint)
    error = RunStopped(message, reason, checkpoint)
    error.code = ASKED[reason]
    return error
