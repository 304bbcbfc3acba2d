"""Room that is reserved on a Ray cluster, as placement groups."""

from __future__ import annotations

from typing import Any

import ray

from orchestrator.runtime import ray_private
from orchestrator.runtime.resources import Resources


class PlacementGroup:
    """Until it is placed, it is demand that the autoscaler sees. If a node dies, Ray places it
    again. Ray never places one on a draining node, but doesn't move one off it either.
    """

    def __init__(self, handle: Any) -> None:
        self.handle = handle

    def nodes(self) -> list[str]:
        """The id of each bundle's node, or an empty list while the group is not placed."""
        about = ray.util.placement_group_table(self.handle)
        if about["state"] != "CREATED":
            return []
        return [node for _, node in sorted(about["bundles_to_node_id"].items())]

    def remove(self) -> None:
        """This also ends an actor that is in the group."""
        ray.util.remove_placement_group(self.handle)


class RayScheduler:
    def reserve_one(self, bundle: Resources, preferred_node: str | None = None) -> PlacementGroup:
        return PlacementGroup(ray_private.placement_group_near(dict(bundle), preferred_node))

    def reserve_together(self, bundle: Resources, count: int, spread: bool) -> PlacementGroup:
        strategy = "SPREAD" if spread else "PACK"
        return PlacementGroup(ray.util.placement_group([dict(bundle)] * count, strategy))

    def draining_nodes(self) -> set[str]:
        return ray_private.draining_nodes()
