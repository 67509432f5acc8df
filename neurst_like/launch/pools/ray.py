"""Hosts as Ray actors in placement groups."""

import contextlib
import os
import time
from typing import Any

from neurst_like import extras
from neurst_like.errors import ConfigError
from neurst_like.launch.pools.pool import Demand, HostFunction, Pool

_SETTLE_SECONDS = 15.0
_RETURN_SECONDS = 5.0


class RayPool(Pool):
    """One group holds the least number of hosts, so two jobs can't each hold half and wait.

    Each further host has a group of its own. While that is pending, it asks the autoscaler for a
    node, and it takes the room as soon as there is some.
    """

    def __init__(self, demand: Demand) -> None:
        self._ray = ray = extras.require("ray", "ray")
        self._demand = demand
        self.cpus = demand.threads_per_op or 1
        self._bundle = {"CPU": self.cpus * demand.replicas}
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            self._connect()
        if ray.cluster_resources().get("GPU") and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            self._bundle["GPU"] = demand.replicas
        self.address = ray.util.get_node_ip_address()
        self.resources = " and ".join(f"{count} {kind}(s)" for kind, count in self._bundle.items())
        self._groups: list[Any] = []
        self._actors: list[Any] = []
        self._calls: list[Any] = []

    def room(self) -> int:
        demand, new_group = self._demand, self._ray.util.placement_group
        self._groups = self._groups or [new_group([self._bundle] * demand.least, "PACK")]
        # Return now. If the first group became ready between here and the end, the job would
        # start on it alone, before the other groups have been asked for.
        if not self._ready_bundles():
            return 0
        if len(self._groups) == 1 and demand.most > demand.least:
            self._groups += [new_group([self._bundle]) for _ in range(demand.most - demand.least)]
            # Starting small would cost a restart, so wait for what the live nodes could hold.
            deadline = time.monotonic() + _SETTLE_SECONDS
            while len(self._ready_bundles()) < min(demand.most, self._capacity()):
                if time.monotonic() > deadline:
                    break
                time.sleep(0.1)
        return len(self._ready_bundles())

    def start(self, hosts: int, function: HostFunction) -> None:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        gpus = self._bundle.get("GPU", 0)

        class Host:  # Local, so that a node without this package can still say what it lacks.
            def run(self, function: HostFunction, index: int) -> None:
                import ray

                # Not CUDA_VISIBLE_DEVICES, which Ray can be told to leave alone.
                function(index, ",".join(map(str, ray.get_gpu_ids())) if gpus else "")

        host = self._ray.remote(num_cpus=self._bundle["CPU"], num_gpus=gpus)(Host)
        self._actors = [
            host.options(scheduling_strategy=PlacementGroupSchedulingStrategy(*bundle)).remote()
            for bundle in self._ready_bundles()[:hosts]
        ]
        self._calls = [actor.run.remote(function, i) for i, actor in enumerate(self._actors)]

    def failure(self) -> str | None:
        if not self._calls:
            return "the room that Ray had offered has gone"
        ended, _ = self._ray.wait(self._calls, num_returns=len(self._calls), timeout=0)
        try:
            self._ray.get(ended)
        except self._ray.exceptions.RayError as error:
            return str(error)
        return None

    def end(self, lost: bool) -> None:
        if self._calls:  # Let the calls return, so that they remove their temporary folders.
            self._ray.wait(self._calls, num_returns=len(self._calls), timeout=_RETURN_SECONDS)
        for actor in self._actors:
            self._ray.kill(actor)
        self._actors, self._calls = [], []
        if lost:  # The first group must be placed again, and the others may hold the room it needs.
            self._release()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            if self._owns_connection:
                stack.callback(self._ray.shutdown)
            self._release()

    def _connect(self) -> None:
        address = os.environ.get("RAY_ADDRESS")
        if address != "local":
            try:
                self._ray.init(address or "auto", logging_level="WARNING")
                return
            except ConnectionError as error:
                if address:
                    raise ConfigError(
                        f"Can't reach Ray at RAY_ADDRESS={address}: {error}"
                    ) from None
        cpus = self._demand.most * self._bundle["CPU"]
        self._ray.init("local", num_cpus=cpus, include_dashboard=False, logging_level="WARNING")

    def _capacity(self) -> int:
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        wanted = self._bundle.items()
        return sum(int(min(node.get(kind, 0) // n for kind, n in wanted)) for node in nodes)

    def _ready_bundles(self) -> list[tuple[Any, int]]:
        """The group and index of each reserved bundle. None count while the first group waits."""
        table = self._ray.util.placement_group_table
        ready = [group for group in self._groups if table(group)["state"] == "CREATED"]
        if not ready or ready[0] is not self._groups[0]:
            return []
        return [(group, index) for group in ready for index in range(group.bundle_count)]

    def _release(self) -> None:
        while self._groups:
            self._ray.util.remove_placement_group(self._groups.pop())
