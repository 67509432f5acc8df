"""Does for Ray and Spark what a cluster's scheduler does: starts a job's hosts, and replaces them.

The job itself is the business of the supervisor on its chief, as under any launcher. That ends with
its host, so when a node is lost all hosts are started again, as often as `Restarts` allows.
"""

import contextlib
import time
from pathlib import Path

from neurst_like.api.observer import Observer
from neurst_like.checkpoints.store import Store
from neurst_like.cluster.launchers.membership import Membership
from neurst_like.errors import Interrupted, TrainingError
from neurst_like.launch.job import Job
from neurst_like.launch.pools.attempt import Attempt
from neurst_like.launch.pools.pool import Pool
from neurst_like.launch.pools.work import Work
from neurst_like.launch.restarts import Restarts
from neurst_like.launch.signals import StopRequests, ignoring_hangups
from neurst_like.remote.layout import CHECKPOINTS

_NOTICE_SECONDS = 5.0


def drive(work: Work, observer: Observer) -> None:
    """Makes attempts until one succeeds, or fails for a reason that no restart can fix."""
    request, stops, restarts = work.request, StopRequests(), Restarts(_whole_job(work))
    with ignoring_hangups():  # A local cluster's processes must outlive a terminal that closes.
        pool = request.pool()
    # Only now, since Ray and Spark install signal handlers of their own as they start.
    with stops.listening(), contextlib.closing(pool):
        while True:
            size = _await_room(work, pool, observer, stops)
            observer.notice(
                f"Starting {size} host(s) on {request.launcher}, each with {pool.resources}."
            )
            try:
                Attempt(work, pool, size, observer, stops).run()
                return
            except TrainingError as error:
                if stops or not (restarting := restarts.after(error, _newest_step(work))):
                    raise
                observer.warn(f"{str(error).splitlines()[0]}\n{restarting}")


def _whole_job(work: Work) -> Job:
    request = work.request
    return Job(
        request.backend,
        request.replicas,
        work.command,
        Path(),
        max_restarts=request.max_restarts,
        cluster=Membership(request.launcher, hosts=request.demand.most),
        min_replicas=request.min_replicas if request.elastic else None,
    )


def _await_room(work: Work, pool: Pool, observer: Observer, stops: StopRequests) -> int:
    request, began, notified = work.request, time.monotonic(), False
    wanted = f"{request.demand.least} host(s) on {request.launcher}, each with {pool.resources}"
    while not (size := pool.room()):
        waited = time.monotonic() - began
        if stops:
            raise Interrupted("Ended by a signal, while waiting for room on the cluster.")
        if waited > request.join_timeout:
            raise TrainingError(
                f"In {request.join_timeout:g} s there was no room for {wanted}. Ask for fewer "
                "replicas, add nodes, or raise --join_timeout."
            )
        if waited > _NOTICE_SECONDS and not notified:
            notified = True
            observer.notice(f"Waiting for room for {wanted}.")
        time.sleep(0.2)
    return size


def _newest_step(work: Work) -> int:
    return max(Store(work.run.path / CHECKPOINTS).steps(), default=0) if work.run else 0
