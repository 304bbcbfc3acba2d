"""A cluster of three ssh hosts and a client, which share no folder, started with `ray up`."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
from ruamel.yaml import YAML

from tests.support import notices
from tests.support.commands import Shell

SCRIPT = Path(__file__).with_name("testhosts.sh")
NODES = {"head": "10.77.0.10", "worker1": "10.77.0.11", "worker2": "10.77.0.12"}
METRICS = "http://10.77.0.10:8080/metrics"
SECRET = "correct-horse-battery"
CLOUDS = {"worker1": "aws", "worker2": "gcp"}  # each asks a mock of that cloud, on its own loopback
METADATA_PORT = 8169


def lacking():
    """Why this machine can't make the hosts, if it can't."""
    if os.geteuid():
        return "making network namespaces needs root"
    tools = ("/usr/sbin/sshd", "ssh", "rsync", "ip", "unshare")
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        return f"the hosts need {', '.join(missing)}"
    if subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        return "this root may not make namespaces"
    return None


def innermost(started):
    """The command itself, of which `nsenter` is the parent."""
    return psutil.Process(started.pid).children()[0]


class Hosts:
    """Commands run in the client's home, where `cluster.yaml` is."""

    def __init__(self, state, cpus=1):
        self.state, self.home = state, state / "client/home"
        self._size = [f"--num-cpus={cpus}", "--object-store-memory=200000000"]

    def up(self, horovod):
        self.do("up", sys.prefix, 2)
        Shell(self.home).orch("init", "own-machines", ".")
        (wheel,) = self.home.glob("dist/*.whl")
        zipfile.ZipFile(wheel).extractall(self.home / "site")
        for host in "client", *NODES:
            self._furnish(host, horovod)
        # As on Debian, each host's own name leads to no address that another can use.
        (self.state / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {' '.join(NODES)}\n")
        self._fill_in(self.home / "cluster.yaml")
        self.run("ray", "up", "--yes", "--no-config-cache", "cluster.yaml")

    def do(self, verb, *arguments):
        subprocess.run(self._command(verb, *arguments), check=True)

    def limit(self, bits_a_second):
        """Limit the rate at which each node sends. `None` lifts the limit."""
        bucket = f"tbf rate {bits_a_second} burst 128kb latency 100ms"
        change = f"replace dev eth0 root {bucket}" if bits_a_second else "delete dev eth0 root"
        for host in NODES:
            self.run("tc", "qdisc", *change.split(), on=host)

    def give_notice(self, host):
        """That worker's cloud announces its end. Its Ray ends once its actors have left.

        Only an actor asks for notices, so a host that has none stays until it gets one.
        """
        assert host in CLOUDS
        (self.state / host / "tmp/spot-notice").touch()

    def has_ray(self, host):
        """Whether that host is still a node."""
        with self.start("pgrep", "--runstates=D,R,S", "--exact", "raylet", on=host) as search:
            return bool(search.communicate()[0])

    def restart_ray(self, host):
        """Take back any notice, end that worker's Ray, and have it join as a new node."""
        assert host in CLOUDS
        (self.state / host / "tmp/spot-notice").unlink(missing_ok=True)
        self.run("ray", "stop", "--force", on=host)  # it sees only this host's processes
        joining = f"--address={NODES['head']}:6379", "--metrics-export-port=8080", *self._size
        self.run("env", "RAY_AUTH_MODE=token", "ray", "start", *joining, on=host)

    def export(self, host, variables):
        """Set those variables for every later command on that host."""
        with (self.state / host / "home/.bashrc").open("a") as file:
            for name, value in variables.items():
                file.write(f"export {name}={shlex.quote(str(value))}\n")

    def copy_horovod(self, host, horovod):
        shutil.copytree(horovod, self.state / host / "home/.cache/orch/horovod" / horovod.name)

    def bytes_sent(self, host):
        pid = (self.state / host / "pid").read_text().split()[0]
        counters = Path(f"/proc/{pid}/net/dev").read_text().partition("eth0:")[2]
        return int(counters.split()[8])

    def start(self, *command, on="client"):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        hearing = ["env", "--default-signal=INT"]  # a shell's background jobs ignore Ctrl-C
        return subprocess.Popen([*hearing, *self._command("run", on, *command)], **streams)

    def run(self, *command, on="client", exits=0):
        with self.start(*command, on=on) as process:
            try:
                out, err = process.communicate(timeout=400)
            finally:
                process.kill()
        assert process.returncode == exits, out + err
        return subprocess.CompletedProcess(command, exits, out, err)

    def orch(self, *arguments, exits=0):
        return self.run("orch", *arguments, exits=exits)

    def json(self, *arguments, exits=0):
        return json.loads(self.orch(*arguments, "--json", exits=exits).stdout)

    def _command(self, verb, *arguments):
        return ["bash", str(SCRIPT), verb, str(self.state), *map(str, arguments)]

    def _furnish(self, host, horovod):
        home = self.state / host / "home"
        self.copy_horovod(host, horovod)
        with (home / ".bashrc").open("a") as file:
            file.write("export PYTHONPATH=~/site\n")
            file.write(f"export API_KEY={SECRET}\n" if host in NODES else "")
        if host in NODES:  # a second interface, which leads nowhere and is first by name
            nowhere = "ip link add a0 type veth peer a1 && ip address add 192.168.77.1/24 dev a0"
            self.run("sh", "-c", f"{nowhere} && ip link set a0 up && ip link set a1 up", on=host)
        if host in CLOUDS:
            shutil.copy(notices.__file__, home)
            serve = f"python notices.py /tmp/spot-notice {METADATA_PORT} >/tmp/notices.log 2>&1"
            self.run("sh", "-c", f"setsid --fork {serve}", on=host)
            self.export(host, notices.variables(CLOUDS[host], METADATA_PORT))

    def _fill_in(self, file):
        """The hosts reach no package index, so they take orch's dependencies from our Python."""
        config = YAML(typ="safe").load(file)
        head, *workers = NODES.values()
        config["provider"] |= {"head_ip": head, "worker_ips": workers}
        config["auth"]["ssh_user"] = "root"
        config["setup_commands"] = ["python -m zipfile --extract ~/orch-dist/orch-*.whl ~/site"]
        small = f" {' '.join(self._size)}"
        config["head_start_ray_commands"][-1] += f"{small} --node-ip-address={head}"
        config["worker_start_ray_commands"][-1] += small
        YAML().dump(config, file)
