"""An ssh tunnel to the head of a cluster that `ray up` has started."""

from __future__ import annotations

import atexit
import os
import re
import shutil
import subprocess
import tempfile
import threading
from functools import cached_property
from pathlib import Path
from typing import Any

from orchestrator.errors import JobError, Unreachable
from orchestrator.references import no_such_path

_OPTIONS = {"BatchMode": "yes", "ConnectTimeout": 10, "ExitOnForwardFailure": "yes",
            "ServerAliveInterval": 5, "ServerAliveCountMax": 3, "ControlPath": "none",
            "LogLevel": "ERROR", "StreamLocalBindUnlink": "yes"}  # fmt: skip
_READY = b"orch-tunnel\n"


class Tunnel:
    """Forwards a Unix socket, which only this user can open, to Ray's API on the head.

    The tunnel closes when this process exits.
    """

    def __init__(self, file: str) -> None:
        self._file = file
        self._ssh: subprocess.Popen[bytes] | None = None
        self._socket = ""
        self._lock = threading.Lock()

    @cached_property
    def takes_token(self) -> bool:
        return bool(_read_config(self._file).get("auth_mode") != "disabled")

    def socket(self) -> str:
        """Return the socket's path. Open the tunnel first, if it is not open or has broken."""
        with self._lock:
            if not self._socket:
                # A socket's path must be short, and TMPDIR may be long.
                folder = tempfile.mkdtemp(prefix="orch-", dir="/tmp")
                atexit.register(shutil.rmtree, folder, ignore_errors=True)
                self._socket = f"{folder}/head"
            if not self._ssh or self._ssh.poll() is not None:
                self._ssh = self._open()
        return self._socket

    def _open(self) -> subprocess.Popen[bytes]:
        host, arguments = login(self._file, self._socket)
        if not shutil.which("ssh"):
            raise JobError(f"reaching {self._file} needs ssh. Install it, or give --address URL.")
        with tempfile.TemporaryFile() as stderr:
            # The remote `cat` keeps the tunnel open until this process closes ssh's stdin.
            ssh = subprocess.Popen(
                ["ssh", *arguments, "--", host, f"echo {_READY.decode().strip()}; cat"],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr,
                start_new_session=True,
            )  # fmt: skip
            if any(line.endswith(_READY) for line in ssh.stdout or []):
                return ssh
            ssh.communicate()
            stderr.seek(0)
            cause = (stderr.read().decode(errors="replace").splitlines() or ["it ended"])[-1]
        cause = cause.removeprefix("ssh: ").strip(".")
        raise Unreachable(
            f"can't reach {host}, the head of {self._file}: {cause}. "
            "Is the cluster up? `ray up` starts it."
        )


def login(file: str, socket: str) -> tuple[str, list[str]]:
    """Return the head's address, and the ssh arguments that forward `socket` to its API."""
    config = _read_config(file)
    options = dict(_OPTIONS)
    provider = config["provider"]
    auth = config["auth"]
    if provider.get("type") == "local":
        if not (host := provider.get("external_head_ip") or provider.get("head_ip")):
            raise JobError(f"{file} has no provider.head_ip.")
        options["StrictHostKeyChecking"] = "accept-new"
    else:
        from orchestrator.runtime.launcher import cloud_head

        host, auth = cloud_head(config, file)
        # Skip the host key check, as `ray up` does: a cloud reuses an address for many machines.
        options |= {"StrictHostKeyChecking": "no", "UserKnownHostsFile": os.devnull}
    named = {"User": "ssh_user", "ProxyCommand": "ssh_proxy_command"}
    options |= {option: auth[key] for option, key in named.items() if key in auth}
    port = re.search(r"--dashboard-port[= ](\d+)", str(config.get("head_start_ray_commands")))
    arguments = [f"-o{name}={value}" for name, value in options.items()]
    if key := auth.get("ssh_private_key"):
        arguments += ["-oIdentitiesOnly=yes", "-i", os.path.expanduser(key)]
    return str(host), [*arguments, "-L", f"{socket}:127.0.0.1:{port[1] if port else 8265}"]


def _read_config(file: str) -> dict[str, Any]:
    from ruamel.yaml import YAML, YAMLError

    try:
        config = YAML(typ="safe", pure=True).load(Path(file).read_bytes())
    except FileNotFoundError:
        raise Unreachable(f"{no_such_path(file)} Name the cluster with --cluster.") from None
    except (OSError, YAMLError) as error:
        raise JobError(f"can't read {file}: {' '.join(str(error).split()):.300}") from None
    if not isinstance(config, dict) or not all(
        isinstance(config.get(section), dict) for section in ("provider", "auth")
    ):
        raise JobError(
            f"{file} is not a file for `ray up`, which needs a provider and an auth section. "
            "With KubeRay, give --address URL."
        )
    return dict(config)
