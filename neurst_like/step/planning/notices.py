"""Tells the user what it costs that a step's examples meet."""

import tensorflow as tf

from neurst_like.step.graphs.partition.micro_batch import Meeting
from neurst_like.step.graphs.user_lines import users_line
from neurst_like.step.planning.dataflow import Dataflow
from neurst_like.step.planning.passes import PassMaker

_NOTABLE_WORK = 1.05


def of(flow: Dataflow, passes: PassMaker, recomputes: bool) -> list[str]:
    notices = []
    gathers = [m for m in passes.held.values() if m.gathers_rows and m.cause is not None]
    if gathers:
        notices.append(
            f"The examples of a batch meet in {_places(gathers)}, so what goes into that is "
            "gathered from all micro-batches."
        )
    work = sum(map(sum, passes.products)) / max(passes.distinct_products, 1)
    if recomputes and work > _NOTABLE_WORK:
        count = sum(map(len, passes.products))
        notices.append(
            f"To see the whole batch, a step makes {count} passes over its micro-batches, with "
            f"{work:.1f} times the matrix products and convolutions of one."
        )
    return notices


def _places(meetings: list[Meeting]) -> str:
    ops: list[tf.Operation] = [meeting.cause for meeting in meetings]
    first, *others = dict.fromkeys(f"{op.type}{users_line(op.traceback)}" for op in ops)
    return first + (f" and {len(others)} more op(s)" if others else "")
