"""Free and total memory under control groups, read from folders that are laid out as the kernel's are."""

from types import SimpleNamespace

import psutil
import pytest

from lightning_flodl.wire import linux
from lightning_flodl.wire.shared import Memory, SharedMemoryShortage

MIB = 2**20
HOST_TOTAL = 64_000
HOST_AVAILABLE = 50_000
UNLIMITED_IN_VERSION_1 = 2**63 - 4096


class Groups:
    """A mount of one version of cgroups. Sizes are in MiB."""

    def __init__(self, folder, version):
        self.process = folder / "proc"
        self.mount = folder / "cgroup"
        self.version = version
        self.process.mkdir()

    def join(self, group, top="/"):
        """Put this process in a group. The mount shows the groups from `top` down."""
        if self.version == 2:
            memberships = f"0::{group}\n"
            source = "cgroup2 cgroup2 rw"
        else:
            memberships = f"5:cpu,cpuacct:/elsewhere\n4:memory:{group}\n1:name=systemd:/\n0::/\n"
            source = "cgroup cgroup rw,memory"
        (self.process / "cgroup").write_text(memberships)
        mounts = f"20 1 8:1 / / rw - ext4 /dev/sda1 rw\n36 20 0:32 {top} {self.mount} rw shared:9 - {source}\n"
        (self.process / "mountinfo").write_text(mounts)

    def add(self, path, limit, used, cache=0, shared=0, outer_limit=None):
        folder = self.mount / path
        folder.mkdir(parents=True, exist_ok=True)
        half = cache * MIB // 2
        if self.version == 2:
            files = {"memory.max": limit * MIB if limit else "max", "memory.current": used * MIB}
            counters = {"file": (cache + shared) * MIB, "active_file": half, "inactive_file": half}
        else:
            own_limit = limit * MIB if limit else UNLIMITED_IN_VERSION_1
            files = {"memory.limit_in_bytes": own_limit, "memory.usage_in_bytes": used * MIB}
            counters = {"total_cache": (cache + shared) * MIB, "total_active_file": half, "total_inactive_file": half}
            counters["hierarchical_memory_limit"] = outer_limit * MIB if outer_limit else own_limit
        files["memory.stat"] = "\n".join(f"{name} {value}" for name, value in counters.items())
        for name, content in files.items():
            (folder / name).write_text(f"{content}\n")


@pytest.fixture(params=[1, 2], ids=["version 1", "version 2"])
def groups(request, tmp_path, monkeypatch):
    groups = Groups(tmp_path, request.param)
    host = SimpleNamespace(total=HOST_TOTAL * MIB, available=HOST_AVAILABLE * MIB)
    monkeypatch.setattr(linux, "_THIS_PROCESS", groups.process)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    return groups


def total_and_available():
    return linux.total_memory() / MIB, linux.available_memory() / MIB


def test_without_groups_or_limits_the_host_counts(groups):
    assert total_and_available() == (HOST_TOTAL, HOST_AVAILABLE)
    groups.join("/user/session")
    groups.add("user/session", None, used=500)
    groups.add("user", 2 * HOST_TOTAL, used=500)
    assert total_and_available() == (HOST_TOTAL, HOST_AVAILABLE)


@pytest.mark.parametrize(("group", "top"), [("/", "/"), ("/docker/abc", "/docker/abc")])
def test_a_container_sees_its_limit_with_or_without_a_namespace(groups, group, top):
    groups.join(group, top)
    groups.add(".", 1000, used=300)
    assert total_and_available() == (1000, 700)


def test_the_page_cache_is_free_and_shared_memory_is_not(groups):
    groups.join("/")
    groups.add(".", 1000, used=990, cache=600, shared=200)
    assert total_and_available() == (1000, 610)


def test_the_tightest_of_nested_groups_counts(groups):
    groups.join("/pod/job/step/task", top="/pod")
    groups.add(".", 4000, used=3900)
    groups.add("job", 1000, used=300)
    groups.add("job/step/task", None, used=200)
    groups.add("another job", 10, used=10)
    assert total_and_available() == (1000, 100)


@pytest.mark.parametrize("groups", [1], indirect=True)
def test_version_1_tells_of_a_limit_outside_the_mount(groups):
    groups.join("/pod/container", top="/pod/container")
    groups.add(".", None, used=300, outer_limit=1000)
    assert total_and_available() == (1000, 700)


def test_a_group_over_its_limit_has_nothing_free(groups):
    groups.join("/")
    groups.add(".", 1000, used=1001)
    assert total_and_available() == (1000, 0)


def test_shared_memory_beyond_the_limit_is_refused_before_it_is_touched(groups):
    groups.join("/")
    groups.add(".", 1000, used=980)
    with pytest.raises(SharedMemoryShortage, match=r"32\.0 MiB of shared memory \(20 MiB are free\).*container"):
        Memory.create(32 * MIB)


def test_this_hosts_own_figures_are_read():
    assert 0 < linux.available_memory() <= linux.total_memory() <= psutil.virtual_memory().total
