import pytest

from kvrelay.resources import free_memory_bytes, usable_cores

V2 = {
    "proc/self/cgroup": "0::/pod/container\n",
    "sys/fs/cgroup/pod/container/memory.max": "max\n",
    "sys/fs/cgroup/pod/container/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/memory.max": "1000\n",
    "sys/fs/cgroup/pod/memory.current": "400\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 300\ninactive_file 60\nactive_file 40\n",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000\n",
}
# The container sees its own group at the top, though the listing gives the host's path.
V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "400\n",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 100\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize("files", [V1, V2])
def test_a_containers_limits_are_respected(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (free_memory_bytes(tmp_path), usable_cores(tmp_path)) == (700, 1)


def test_without_control_groups_the_machine_is_the_limit(tmp_path):
    assert free_memory_bytes(tmp_path) > 100 << 20
