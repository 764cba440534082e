"""Names this release, the Lightning and torch that it supports, and the version of each stored or sent format."""

from .errors import UsageError, quoted

__version__ = "0.4.0"

# As in pyproject.toml. The range of Lightning holds for `pytorch_lightning` too.
SUPPORTED_LIGHTNING = ">=2.6.0,<2.7"
SUPPORTED_TORCH = ">=2.11"

PROTOCOL = 5
CHECKPOINT_FORMAT = 1
METADATA_FORMAT = 1
RECOVERY_FORMAT = 1
RECORD_FORMAT = 1
CLUSTER_FORMAT = 1
STATES_FORMAT = 1
STRATEGY_FORMAT = 1
LOOP_FORMAT = 1


def is_within(release: str, supported: str) -> bool:
    """Whether a release is in a range, by pip's rules. A build such as `2.6.1rc0` or `2.6.1+local` counts too."""
    # These are imported here, since every sidecar imports this module and has no use for them.
    from packaging.specifiers import SpecifierSet
    from packaging.version import InvalidVersion, Version

    try:
        return SpecifierSet(supported).contains(Version(release), prereleases=True)
    except InvalidVersion:
        return False


def check_lightning(distribution: str, release: str) -> None:
    """Refuse a release of `lightning` or `pytorch-lightning` whose private names the strategy was not written for."""
    if not is_within(release, SUPPORTED_LIGHTNING):
        raise UsageError(
            f"lightning-flodl {__version__} supports {distribution}{SUPPORTED_LIGHTNING}, and {distribution} {release} "
            f'is installed. Run: pip install "{distribution}{SUPPORTED_LIGHTNING}"'
        )


def check_format(found: object, known: int, what: str, error: type[ValueError] = ValueError) -> None:
    """Refuse a stored format that this release cannot read."""
    if not isinstance(found, int) or isinstance(found, bool) or found < 1:
        raise error(f"{what} has no valid format version (found {quoted(found)}): it is damaged. Use an earlier copy.")
    if found > known:
        raise error(
            f"{what} has format version {found}, and lightning-flodl {__version__} reads up to {known}. "
            "Upgrade lightning-flodl."
        )
