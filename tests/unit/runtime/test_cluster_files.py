"""The clouds' files in `cluster/`. `test_shipping.py` checks them against the schemas."""

import json
import sys
from pathlib import Path

import boto3
import pytest
from ruamel.yaml import YAML

from orchestrator.cli.drain import drain
from tests.support.commands import Shell

pytest_plugins = ["tests.support.stores"]

CLUSTER = Path(__file__).parents[3] / "cluster"
# What `ray up` does for the head, and then its autoscaler for the workers.
CREATE_NODES = """
import yaml
from ray.autoscaler._private import commands, providers
config = commands._bootstrap_config(yaml.safe_load(open("cluster.yaml")), no_config_cache=True)
provider = providers._get_node_provider(config["provider"], config["cluster_name"])
for name, node_type in config["available_node_types"].items():
    provider.create_node(node_type["node_config"], {"ray-user-node-type": name}, 1)
"""


def load(name):
    return list(YAML(typ="safe", pure=True).load_all(CLUSTER / name))[-1]


@pytest.mark.parametrize(("name", "cloud"), [("aws", "aws"), ("gcp", "gcp"), ("own-machines", "")])
def test_only_a_clouds_own_file_turns_its_notices_on_and_only_for_workers(name, cloud):
    config = load(f"{name}.yaml")
    words = config.pop("worker_start_ray_commands")[-1].partition("ray start")[0].split()
    switches = [word for word in words if "ORCH_SPOT_NOTICES" in word]
    assert switches == ([f"ORCH_SPOT_NOTICES={cloud}"] if cloud else [])
    assert "ORCH_SPOT_NOTICES" not in json.dumps(config)


def test_each_worker_pod_has_an_account_and_drains_within_its_grace_period():
    *others, cluster = YAML(typ="safe", pure=True).load_all(CLUSTER / "kuberay.yaml")
    accounts = {each["metadata"]["name"] for each in others if each["kind"] == "ServiceAccount"}
    for group in cluster["spec"]["workerGroupSpecs"]:
        pod = group["template"]["spec"]
        orch, name, *arguments = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
        assert (orch, name) == ("orch", drain.name) and pod["serviceAccountName"] in accounts
        timeout = drain.make_context(name, arguments).params["timeout"]
        assert timeout < pod["terminationGracePeriodSeconds"]


def test_gcps_workers_have_an_account_and_leave_nothing_behind():
    for name in "gpu", "cpu":
        config = load("gcp.yaml")["available_node_types"][name]["node_config"]
        assert config["scheduling"]["instanceTerminationAction"] == "DELETE"
        assert config["serviceAccounts"] and config["disks"][0]["autoDelete"]
        assert config["disks"][0]["initializeParams"]["diskType"].endswith("/pd-balanced")


def test_awss_head_may_pass_the_role_of_each_type_of_worker():
    resources = load("aws/roles.yaml")["Resources"]
    roles = {
        each["Properties"]["InstanceProfileName"]: each["Properties"]["Roles"][0]["Ref"]
        for each in resources.values()
        if each["Type"] == "AWS::IAM::InstanceProfile"
    }
    role_of = {
        name: roles[node_type["node_config"]["IamInstanceProfile"]["Name"]]
        for name, node_type in load("aws.yaml")["available_node_types"].items()
    }
    (policy,) = resources[role_of.pop("head")]["Properties"]["Policies"]
    allowed = {each["Action"]: each["Resource"] for each in policy["PolicyDocument"]["Statement"]}
    for role in role_of.values():
        assert allowed["iam:PassRole"] == {"Fn::GetAtt": [role, "Arn"]}
        assert {"Ref": role} in resources["Storage"]["Properties"]["Roles"]


@pytest.mark.slow
def test_rays_provider_creates_each_of_awss_nodes_in_moto(s3, tmp_path):
    shell = Shell(tmp_path, HOME=str(tmp_path), TMPDIR=str(tmp_path))
    shell.orch("init", "aws", ".")
    session = boto3.Session(region_name="us-west-2")
    for resource in YAML(typ="safe", pure=True).load(tmp_path / "roles.yaml")["Resources"].values():
        if name := resource["Properties"].get("InstanceProfileName"):
            session.client("iam").create_instance_profile(InstanceProfileName=name)
    shell.run(sys.executable, "-c", CREATE_NODES)

    found = {}
    for reservation in session.client("ec2").describe_instances()["Reservations"]:
        (node,) = reservation["Instances"]
        assert node["ImageId"].startswith("resolve:ssm:") and node["KeyName"]
        profile = node["IamInstanceProfile"]["Arn"].rpartition("/")[2]
        found[node["InstanceType"]] = profile, node.get("InstanceLifecycle")
    assert found == {
        "m6i.xlarge": ("orch-head", None),
        "g5.xlarge": ("orch-worker", "spot"),
        "c6i.4xlarge": ("orch-worker", "spot"),
    }
