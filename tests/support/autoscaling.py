"""Ray's real autoscaler, whose nodes are processes on one test host.

That host has PID and network namespaces of its own, so this Ray sees no other, and no network.
"""

import json
import sys
from pathlib import Path

from tests.support.hosts import Hosts

ROOT = Path(__file__).parents[2]
ADDRESS = "10.77.0.2:6379"
HOME = "/home/node"  # as the host sees it
HEAD_ID = "f" * 51 + "00000"  # the id that the fake provider expects
NODE = {"CPU": 1, "object_store_memory": 80 << 20}
CONFIG = {
    "cluster_name": "test",
    "max_workers": 3,
    "idle_timeout_minutes": 0.1,
    "provider": {
        "type": "external",
        "module": "tests.support.fake_cloud.Provider",
        "gcs_address": ADDRESS,
        "launch_multiple": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
    },
    "auth": {},
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "spot": {"resources": NODE, "node_config": {}, "min_workers": 0, "max_workers": 3},
    },
    "file_mounts": {},
    "cluster_synced_files": [],
    "initialization_commands": [],
    "setup_commands": [],
    "head_setup_commands": [],
    "worker_setup_commands": [],
    "head_start_ray_commands": [],
    "worker_start_ray_commands": [],
}
HEAD_VARIABLES = {
    "RAY_FAKE_CLUSTER": 1,
    "RAY_enable_autoscaler_v2": 1,
    "AUTOSCALER_UPDATE_INTERVAL_S": 1,
    "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
    "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID,
}


class AutoscalingHost(Hosts):
    """As on KubeRay's head, no file there tells orch which nodes may come."""

    def up(self, horovod):
        self.do("up", sys.prefix, 0, ROOT)
        self.copy_horovod("client", horovod)
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks the clouds
        (self.home / "autoscaling.yaml").write_text(json.dumps(CONFIG))
        exported = {
            "PYTHONPATH": ROOT,
            "RAY_SCHEDULER_EVENTS": 0,
            "RAY_AUTH_MODE": "disabled",
            "RAY_USAGE_STATS_KUBERAY_IN_USE": 1,
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
        }
        self.export("client", exported)
        self.run(
            "env", *(f"{name}={value}" for name, value in HEAD_VARIABLES.items()),
            "ray", "start", "--head", "--num-cpus=0", "--include-dashboard=false",
            "--object-store-memory=100000000", f"--autoscaling-config={HOME}/autoscaling.yaml",
        )  # fmt: skip

    def set_quota(self, has_quota):
        mark = self.home / "no-quota"
        mark.unlink() if has_quota else mark.touch()

    def worker_nodes(self):
        """How many there are, counted by their processes."""
        raylets = self.run("pgrep", "--count", "--runstates=D,R,S", "--exact", "raylet")
        return int(raylets.stdout) - 1
