"""Several replicas in the test's own process, for the step's logic. It is no test of an engine."""

import functools

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from neurst_like import private
from neurst_like.api.backend import Alone
from neurst_like.cluster.topology import Topology


class InMemory(Alone):
    """A variable gets its other copies when the step first asks, and they follow eager writes."""

    name = "in_memory"

    def __init__(self, replicas):
        super().__init__(Topology(replicas=replicas))
        self._copies = {}

    @property
    def devices(self):
        return ("",) * self.size

    def copies(self, variable):
        if id(variable) not in self._copies:
            first = private.storage(variable)
            with tf.init_scope():
                # Not by tf.Variable, for which a tf.function would trace the step a second time.
                others = [ResourceVariable(first.numpy(), False) for _ in self.devices[1:]]
            for other in others:
                private.pass_for(other, variable)
            for name in ("assign", "assign_add", "assign_sub"):
                setattr(first, name, functools.partial(_write, getattr(first, name), first, others))
            self._copies[id(variable)] = variable, [first, *others]
        return self._copies[id(variable)][1]

    def sum_each(self, vectors):
        return [tf.add_n(list(vectors))] * self.size


def _write(write, first, others, *arguments, **options):
    """The step writes to each copy itself. Outside it, as in a callback, all get the value."""
    result = write(*arguments, **options)
    for other in others if tf.executing_eagerly() else ():
        other.assign(first)
    return result
