"""Hosts as the tasks of a Spark barrier stage."""

import math
import os
import re
import socket
import sys
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

from neurst_like import extras
from neurst_like.errors import ConfigError
from neurst_like.launch.pools.pool import Demand, HostFunction, Pool

_RETURN_SECONDS = 5.0


def visible_gpus(addresses: Sequence[str], environment: Mapping[str, str]) -> str:
    """`CUDA_VISIBLE_DEVICES` for a task that Spark has given these GPU addresses.

    If the executor has that variable, an address is an index into it, as in PySpark's own
    `TorchDistributor`. One that is not a number, such as a UUID, names the GPU itself.
    """
    if "CUDA_VISIBLE_DEVICES" not in environment:
        return ",".join(addresses)
    visible = environment["CUDA_VISIBLE_DEVICES"]
    devices = visible.split(",") if visible else []
    try:
        return ",".join(devices[int(a)] if a.isdecimal() else a for a in addresses)
    except IndexError:
        raise ConfigError(
            f"Spark gave this task GPU {','.join(addresses)}, but its executor has "
            f"CUDA_VISIBLE_DEVICES='{visible}'. Have the discovery script count those from 0."
        ) from None


class SparkPool(Pool):
    def __init__(self, demand: Demand) -> None:
        if demand.least < demand.most:
            raise ConfigError("--min_replicas needs --launcher=ray: a Spark stage has one size.")
        self._spark = extras.require("pyspark", "spark")
        self._hosts = demand.most
        self._context, self._owns_context = self._connect()
        setting = self._context.getConf().get
        task_cpus = Decimal(setting("spark.task.cpus", "1"))  # From Spark 4.3 on, 0.5 is allowed.
        self.cpus = max(1, int(task_cpus // demand.replicas))
        self.resources = f"one task of {task_cpus} CPU(s)"
        self._stage: threading.Thread | None = None
        self._group = ""
        self._failures: list[str] = []
        try:
            self.address = socket.gethostbyname(setting("spark.driver.host"))
            self._require_slots(task_cpus)
        except BaseException:
            self.close()
            raise

    def room(self) -> int:
        """Spark has no reservations. Its scheduler holds the stage back until all of it fits."""
        return self._hosts

    def start(self, hosts: int, function: HostFunction) -> None:
        group = self._group = f"neurst-like-{uuid.uuid4().hex}"
        failures = self._failures = list[str]()

        def task(_: Iterator[int]) -> list[int]:
            from pyspark import BarrierTaskContext

            context = BarrierTaskContext.get()
            gpus = context.resources().get("gpu")
            function(
                context.partitionId(), visible_gpus(gpus.addresses if gpus else [], os.environ)
            )
            return []

        def run() -> None:
            try:
                self._context.setJobGroup(group, "neurst-like", interruptOnCancel=True)
                self._context.parallelize(range(hosts), hosts).barrier().mapPartitions(
                    task
                ).collect()
            except Exception as error:
                failures.append(re.sub(r"\n\s+(at |\.\.\. ).*", "", str(error)))

        self._stage = self._spark.InheritableThread(run, daemon=True)
        self._stage.start()

    def failure(self) -> str | None:
        return next(iter(self._failures), None)

    def end(self, lost: bool) -> None:
        if self._stage:
            self._stage.join(_RETURN_SECONDS)
            if self._stage.is_alive():
                self._context.cancelJobGroup(self._group)
                self._stage.join(_RETURN_SECONDS)
        self._stage = None

    def close(self) -> None:
        if self._owns_context:
            self._context.stop()

    def _connect(self) -> tuple[Any, bool]:
        """The running context, or a new one, and whether it is new."""
        if os.environ.get("SPARK_REMOTE"):
            raise ConfigError("Spark Connect has no barrier stages. Unset SPARK_REMOTE.")
        # Spark reads MASTER only if neither --master nor spark-defaults.conf names one.
        defaults = {"MASTER": f"local[{self._hosts}]", "PYSPARK_PYTHON": sys.executable}
        added = {name: value for name, value in defaults.items() if name not in os.environ}
        os.environ.update(added)
        mark = uuid.uuid4().hex  # getOrCreate does not say which of the two it did.
        try:
            settings = self._spark.SparkConf().set("spark.neurst_like.started", mark)
            settings.setIfMissing("spark.ui.showConsoleProgress", "false")
            context = self._spark.SparkContext.getOrCreate(settings)
        except Exception as error:
            raise ConfigError(
                f"Spark did not start: {str(error).strip().splitlines()[0]} "
                "Check the master's URL, and that Java 17 or later is installed."
            ) from error
        finally:
            for name in added:
                del os.environ[name]
        return context, context.getConf().get("spark.neurst_like.started") == mark

    def _require_slots(self, task_cpus: Decimal) -> None:
        """A cluster may yet gain executors, but a local master never will."""
        master = self._context.master
        if local := re.fullmatch(r"local(?:\[(\d+|\*)(?:, *\d+)?\])?", master):
            cores = self._context.defaultParallelism if local[1] == "*" else int(local[1] or 1)
            if cores // task_cpus < self._hosts:
                raise ConfigError(
                    f"Spark's master {master} runs {cores // task_cpus} task(s) at once, and this "
                    f"job needs {self._hosts}. Use local[{math.ceil(self._hosts * task_cpus)}]."
                )
