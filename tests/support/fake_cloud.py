"""Ray's fake node provider, with a quota that a test can take away. The autoscaler imports this."""

from pathlib import Path

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
from ray.autoscaler.node_launch_exception import NodeLaunchException


class Provider(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, *arguments):
        if Path("~/no-quota").expanduser().exists():  # Ray's AWS provider raises this type too
            raise NodeLaunchException("MaxSpotInstanceCountExceeded", "the quota is 0.", None)
        return super().create_node_with_resources_and_labels(*arguments)
