"""The cores and memory of this machine, and the folder where it keeps orch's caches."""

import math
import os
import platform
import shutil
import subprocess
from pathlib import Path

from orchestrator.errors import OrchError


def cores() -> int:
    """Return the number of cores that this process may use, within its container's quota."""
    allowed = len(os.sched_getaffinity(0))
    limit = Path("/sys/fs/cgroup/cpu.max")
    if not limit.exists():
        return allowed
    quota, period = limit.read_text().split()
    if quota == "max":
        return allowed
    return min(allowed, math.ceil(int(quota) / int(period)))


def memory() -> int:
    """Return the bytes of memory that this machine has, within its container's limit."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = Path("/sys/fs/cgroup/memory.max")
    allowed = limit.read_text().strip() if limit.exists() else "max"
    return total if allowed == "max" else min(total, int(allowed))


def free_memory() -> int:
    import psutil

    return min(memory(), int(psutil.virtual_memory().available))


def gpus() -> list[str]:
    """The NVIDIA GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name.strip() for name in visible.split(",") if name.strip()]
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return [] if done.returncode else done.stdout.split()


def processor() -> dict[str, str]:
    """The first processor's entry in /proc/cpuinfo."""
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    pairs = (line.partition(":") for line in first.splitlines())
    return {"model name": platform.machine()} | {k.strip(): v.strip() for k, _, v in pairs}


def cache(name: str) -> Path:
    """Return the named cache folder, under ORCH_CACHE or ~/.cache/orch. Create it if needed."""
    user = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = Path(os.environ.get("ORCH_CACHE") or user / "orch").absolute() / name
    try:
        # "~" stays unexpanded for a user with no entry in passwd, as is common in containers.
        if folder.parts[-4:-3] == ("~",):
            raise OSError("this user has no home folder")
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable_cache(folder, error) from None
    return folder


def unwritable_cache(folder: Path, error: OSError) -> OrchError:
    return OrchError(
        f"can't write to orch's cache, {folder}: {error.strerror or error}. Set ORCH_CACHE to a "
        "folder that you can write to."
    )
