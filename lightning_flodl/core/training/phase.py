"""Says which collective calls are allowed in each phase of a rank's work."""

from enum import Enum

Phase = Enum("Phase", "ALONE TOGETHER LOCKSTEP WINDOW EQUAL_BATCHES EQUAL_HOOKS SHARED_BATCHES SHARED_HOOKS")
# Calls by Lightning's own callbacks, by `self.log`, by torchmetrics, `save_checkpoint`, and all the user's others.
Caller = Enum("Caller", "STOCK LOG METRIC SAVE USER")
# NOTE meets too, and is remembered: the ranks must stay in step for such code. LOCAL answers with the rank's own value.
Verdict = Enum("Verdict", "MEET NOTE LOCAL REFUSE")

_TABLE = """
                STOCK  LOG    METRIC  SAVE    USER
ALONE           LOCAL  LOCAL  LOCAL   LOCAL   LOCAL     a joining rank that starts up, or a halted one
TOGETHER        MEET   MEET   MEET    MEET    MEET      all ranks run the same line, with one model
LOCKSTEP        NOTE   NOTE   NOTE    NOTE    NOTE      a window in which every rank takes one step
WINDOW          LOCAL  LOCAL  REFUSE  LOCAL   REFUSE    any other window
EQUAL_BATCHES   MEET   MEET   NOTE    NOTE    NOTE      an evaluation on DDP's shards: its batches
EQUAL_HOOKS     MEET   MEET   MEET    MEET    NOTE      and the hooks around them
SHARED_BATCHES  LOCAL  LOCAL  REFUSE  REFUSE  REFUSE    an evaluation that is shared out by speed: its batches
SHARED_HOOKS    MEET   MEET   MEET    MEET    REFUSE    and the hooks around them
"""
_CALLERS, *_ROWS = (line.split() for line in _TABLE.strip().splitlines())
ALLOWED = {(Phase[row[0]], Caller[name]): Verdict[row[1 + at]] for row in _ROWS for at, name in enumerate(_CALLERS)}
