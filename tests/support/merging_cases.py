"""More of support.cases: values that are not plain means, and examples that meet."""

import functools

from neurst_like import GradAccumModel
from support import merging as kinds
from support.batch_models import CASES
from support.cases import case, case_on, listed
from support.groups import TWO_KINDS


@case(2, only=TWO_KINDS)
def merging(backend, folder):
    with backend.scope():
        model = kinds.every_kind()
    return kinds.fitted(GradAccumModel, model)


@case(2, only=["byteps"])
def table_at_the_edge(backend, folder):
    return kinds.table_at_the_edge()


MEETINGS = {
    "texts padded to the longest": ("horovod", 3),  # Its third replica gets none of the last batch.
    "contrastive": ("byteps", 2),
    "batch norm of images": ("multi_worker_mirrored", 2),
    "queue": ("mirrored", 3),
}


def met(name, backend, folder):
    weights, *logs = CASES[name].by_us(backend)
    return listed(weights), *logs


for _name, _group in MEETINGS.items():
    case_on(_group, name=_name.replace(" ", "_"))(functools.partial(met, _name))
