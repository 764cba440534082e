"""The release, and the version of each format that is stored or sent."""

from .errors import quoted

__version__ = "0.3.0"

PROTOCOL = 3
CHECKPOINT_FORMAT = 1
METADATA_FORMAT = 1
RECOVERY_FORMAT = 1
RECORD_FORMAT = 1
CLUSTER_FORMAT = 1
STATES_FORMAT = 1
STRATEGY_FORMAT = 1


def check_format(found: object, known: int, what: str, error: type[ValueError] = ValueError) -> None:
    """Refuse a stored format that this release cannot read."""
    if not isinstance(found, int) or isinstance(found, bool) or found < 1:
        raise error(f"{what} has no valid format version (found {quoted(found)}): it is damaged. Use an earlier copy.")
    if found > known:
        raise error(
            f"{what} has format version {found}, and lightning-flodl {__version__} reads up to {known}. "
            "Upgrade lightning-flodl."
        )
