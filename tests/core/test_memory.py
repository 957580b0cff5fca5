import subprocess
import sys

import pytest

from fedthorn.core import memory
from fedthorn.errors import FedthornError

MB = 10**6
GROUPS = {
    "version 2, limited above": (
        "0::/pod/box",
        {
            "pod/memory.max": 90 * MB,
            "pod/memory.stat": f"anon {30 * MB}\nfile {50 * MB}",
            "pod/box/memory.max": "max",
        },
    ),
    "version 1, whose container sees its own group as the root": (
        "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f",
        {"memory/memory.limit_in_bytes": 70 * MB, "memory/memory.stat": f"total_rss {10 * MB}"},
    ),
}


@pytest.mark.parametrize(("own", "files"), GROUPS.values(), ids=GROUPS)
def test_a_containers_limit_counts_and_its_file_cache_does_not(tmp_path, monkeypatch, own, files):
    for name, content in {**files, "own": own}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    memory.require_memory(60 * MB, "a round", "lower per-round")
    message = "a round needs about 2.5 GB of memory, and 60 MB is available: lower per-round"
    with pytest.raises(FedthornError, match=message):
        memory.require_memory(2500 * MB, "a round", "lower per-round")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
@pytest.mark.parametrize("flag", ["-v", "-d"])
def test_what_ulimit_leaves_can_be_allocated_and_no_more(flag):
    code = (
        "from fedthorn.core.memory import available_bytes as free;"
        "bytes(free() - 10**7); print('fits', flush=True); bytes(free() + 10**7)"
    )
    command = ["sh", "-c", f'ulimit {flag} 200000; exec "$0" -c "$1"', sys.executable, code]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, done.stderr.split()[-1]) == ("fits\n", "MemoryError")
