from tests.compat.cases import callbacks, clock, collectives, data, entry_points, metrics, optimization, promises
from tests.compat.kit import CASES

__all__ = ["CASES", "callbacks", "clock", "collectives", "data", "entry_points", "metrics", "optimization", "promises"]
