"""Fetching, patching and building Horovod: once for each TensorFlow, Python and patch.

Horovod ships as source only, and no longer builds on current TensorFlow. `horovod.diff` fixes
that, and adds `horovod_abort()`, with which the surviving workers leave a broken group at once.
It also makes Gloo use the connections that `mesh.py` has made, in place of its own rendezvous.
"""

from __future__ import annotations

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from orchestrator import machine
from orchestrator.errors import JobError, OrchError
from workers.comm import nccl, patch
from workers.packages import PIP_OPTIONS, pip_environment

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
PATCH = Path(__file__).with_name("horovod.diff")
# They are installed in the build's temporary folder, so the user's own versions stay as they are.
TOOLS = (
    "cmake==3.31.10",
    "ninja==1.13.2",
    "packaging==26.4",
    "pip==26.3.1",
    "setuptools==84.2.1",
    "wheel==0.48.0",
)
# Most of a build is the parsing of headers, so each library is compiled as one file. Horovod only
# moves orch's bytes, and adds none, so it gains nothing from more optimization.
_QUICK_BUILD = (
    "-DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 "
    "'-DCMAKE_CXX_FLAGS_RELEASE=-O1 -DNDEBUG'"
)
_BUILD_TIMEOUT = 3600  # seconds

Note = Callable[[str], None]


def location(with_nccl: bool = False) -> Path:
    """The folder of the build that suits this machine, whether or not it exists yet."""
    digest = hashlib.sha256(PATCH.read_bytes() + f"{SHA256} {_QUICK_BUILD}".encode()).hexdigest()
    tags = [VERSION, f"tf{metadata.version('tensorflow')}", sys.implementation.cache_tag]
    if with_nccl:
        tags.append(f"nccl{nccl.version()}")
    return machine.cache("horovod") / "-".join([*tags, platform.machine(), digest[:12]])


def ensure(note: Note, with_nccl: bool = False) -> Path:
    """Build Horovod if it is missing, and return its folder. That appears whole, by one rename."""
    target = location(with_nccl)
    if target.exists():
        return target
    lock = FileLock(f"{target}.lock")
    _acquire(lock, note)
    try:
        if not target.exists():
            _build(target, note, with_nccl)
    finally:
        lock.release()
    return target


def _acquire(lock: BaseFileLock, note: Note) -> None:
    try:
        try:
            lock.acquire(timeout=0)
        except Timeout:
            note("waiting for another process to build Horovod")
            lock.acquire(timeout=_BUILD_TIMEOUT)
    except Timeout:
        raise OrchError(f"another process has held {lock.lock_file} for an hour. End it.") from None
    except OSError as error:
        raise machine.unwritable_cache(Path(lock.lock_file).parent, error) from None


def check_can_build(with_nccl: bool = False) -> None:
    """Refuse at once if this machine has no build, and no compiler to make one."""
    wanted = os.environ.get("CXX")
    candidates = wanted.split()[:1] if wanted else ["c++", "g++", "clang++"]
    target = location(with_nccl)
    if target.exists() or any(map(shutil.which, candidates)):
        return
    missing = f"CXX={wanted}" if wanted else "g++"
    raise JobError(
        f"several workers need Horovod. Building it needs a C++ compiler, and {missing} was not "
        "found. Install one (`apt install g++`, or `dnf install gcc-c++`), or point CXX at it. Or "
        f"copy {target} from a machine that has built it. One worker needs neither."
    )


def _build(target: Path, note: Note, with_nccl: bool) -> None:
    check_can_build(with_nccl)
    for leftover in target.parent.glob(f"{target.name}.build*"):  # from a build that was killed
        shutil.rmtree(leftover, ignore_errors=True)
    log = Path(f"{target}.log")
    log.write_text("")
    with tempfile.TemporaryDirectory(prefix=f"{target.name}.build", dir=target.parent) as folder:
        scratch = Path(folder)
        tools = scratch / "tools"
        environment = _build_environment(tools)
        if with_nccl:
            environment |= nccl.build_settings(scratch)
        environment["HOROVOD_CMAKE_ARGS"] = "" if with_nccl else _QUICK_BUILD

        note(f"fetching Horovod {VERSION}, to build it once for this machine (a minute or two)")
        _install_tools(tools, log)
        source = _fetch_source(scratch, environment, log)
        patch.apply(PATCH.read_text(), source)

        note("building Horovod")
        built = scratch / "built"
        command = ["setup.py", "--quiet", "build", f"--build-lib={built}"]
        if not _run_python(command, source, environment, log):
            raise OrchError(
                "Horovod failed to build. It needs a C++17 compiler (g++ 9 or later; CXX chooses "
                f"one) and 1 GB of memory for each core. The end of {log}:\n{_tail(log)}"
            )
        built.rename(target)


def _install_tools(tools: Path, log: Path) -> None:
    options = ["--no-deps", "--no-user", "--no-compile", "--only-binary=:all:", f"--target={tools}"]
    command = ["-m", "pip", "install", *PIP_OPTIONS, *options, *TOOLS]
    if not _run_python(command, tools.parent, pip_environment(), log):
        raise _fetch_error("the tools that build Horovod", log)


def _fetch_source(scratch: Path, environment: dict[str, str], log: Path) -> Path:
    (scratch / "pinned.txt").write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
    options = ["--no-deps", "--no-build-isolation", "--require-hashes", "--requirement=pinned.txt"]
    command = ["-m", "pip", "download", *PIP_OPTIONS, *options]
    if not _run_python(command, scratch, environment, log):
        raise _fetch_error(f"horovod=={VERSION}", log)
    with tarfile.open(scratch / f"horovod-{VERSION}.tar.gz") as archive:
        archive.extractall(scratch, filter="data")
    return scratch / f"horovod-{VERSION}"


def _fetch_error(what: str, log: Path) -> OrchError:
    return OrchError(
        f"pip could not fetch {what} from a package index. Set PIP_INDEX_URL to an index that this "
        f"machine reaches, or PIP_FIND_LINKS to a folder that holds horovod-{VERSION}.tar.gz and "
        f"the wheels of {' '.join(TOOLS)}. The end of {log}:\n{_tail(log)}"
    )


def _run_python(arguments: list[str], folder: Path, environment: dict[str, str], log: Path) -> bool:
    """Run Python in `folder`, append its output to `log`, and return whether it succeeded."""
    with log.open("a") as file:
        done = subprocess.run(
            [sys.executable, *arguments], cwd=folder, env=environment, check=False,
            stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.STDOUT,
        )  # fmt: skip
    return done.returncode == 0


def _build_environment(tools: Path) -> dict[str, str]:
    """The user's variables, without their Horovod settings, and with our tools ahead of theirs."""
    inherited = {k: v for k, v in pip_environment().items() if not k.startswith("HOROVOD_")}
    return inherited | {
        "PATH": _prepended("PATH", tools / "cmake/data/bin", tools / "bin"),
        "PYTHONPATH": _prepended("PYTHONPATH", tools),
        "CMAKE_GENERATOR": "Ninja",  # it comes as a wheel, so the machine needs no `make`
        "CMAKE_BUILD_PARALLEL_LEVEL": str(min(machine.cores(), 8)),
        # Unless this holds some flag, Horovod compiles for this processor's own instructions.
        "HOROVOD_BUILD_ARCH_FLAGS": "-DPORTABLE",
        "MAKEFLAGS": "-s",  # unless this is set, Horovod runs 8 compilers on any machine
        **{f"HOROVOD_WITH_{part}": "1" for part in ("TENSORFLOW", "GLOO")},
        **{f"HOROVOD_WITHOUT_{part}": "1" for part in ("PYTORCH", "MXNET", "MPI")},
    }


def _prepended(variable: str, *folders: Path) -> str:
    """The value of a search path such as PATH, with `folders` at its start."""
    entries = [str(folder) for folder in folders]
    if current := os.environ.get(variable):
        entries.append(current)
    return os.pathsep.join(entries)


def _tail(log: Path) -> str:
    return "\n".join(f"  {line:.200}" for line in log.read_text(errors="replace").splitlines()[-8:])
