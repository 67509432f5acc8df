"""Keras on JAX at its best on CPUs: one jitted step, which is given its state's buffers to reuse.

It runs until it is killed, in an environment that has JAX and Keras, and not this package.
"""

import argparse
import functools
import itertools
import os
from typing import Any

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.architectures import BY_CASE
from benchmarks.cases import CASES, REPLICAS, batches, examples, peer_parser


def _train(options: argparse.Namespace) -> None:
    model, optimizer = BY_CASE[options.case](), keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)
    criterion = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    # Each device takes as many micro-batches as a replica of ours, unless that is one.
    count = 1 if options.micro_batches == REPLICAS else options.micro_batches // options.devices

    @functools.partial(jax.value_and_grad, has_aux=True)
    def gradients_of(weights: Any, others: Any, x: Any, y: Any) -> Any:
        outputs, others = model.stateless_call(weights, others, x, training=True)
        return criterion(y, outputs) / count, others

    @functools.partial(jax.jit, donate_argnums=(0, 1, 2))
    def step(weights: Any, others: Any, slots: Any, x: Any, y: Any) -> Any:
        def add(so_far: Any, micro_batch: Any) -> Any:
            (loss, others), gradients = gradients_of(weights, so_far[0], *micro_batch)
            return (others, jax.tree.map(jax.numpy.add, so_far[1], gradients)), loss

        if count == 1:
            (loss, others), total = gradients_of(weights, others, x[0], y[0])
        else:
            zeros = jax.tree.map(jax.numpy.zeros_like, weights)
            (others, total), loss = jax.lax.scan(add, (others, zeros), (x, y))
        weights, slots = optimizer.stateless_apply(slots, total, weights)
        return (weights, others, slots), loss.sum()

    mesh = Mesh(np.array(jax.devices()), "batch")
    variables = model.trainable_variables, model.non_trainable_variables, optimizer.variables
    values = tuple([variable.value for variable in each] for each in variables)
    state = jax.device_put(values, NamedSharding(mesh, PartitionSpec()))
    split = NamedSharding(mesh, PartitionSpec(None, "batch"))
    x, y = examples(options.case)
    for number, batch in enumerate(itertools.cycle(batches(options.case)), 1):
        data = x[batch.reshape(count, -1)], y[batch.reshape(count, -1)]
        state, loss = step(*state, *(jax.device_put(data, split) if mesh.size > 1 else data))
        if mesh.size > 1:  # With several steps in flight, its all-reduce can deadlock.
            loss.block_until_ready()
        if number % CASES[options.case].window == 0:
            print(f"step {number}/ loss {float(loss):.4f}", flush=True)


def main() -> None:
    parser = peer_parser(__doc__)
    parser.add_argument("--devices", type=int, default=1)
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", options.devices)
    keras.config.set_dtype_policy("mixed_bfloat16" if options.bfloat16 else "float32")
    _train(options)


if __name__ == "__main__":
    main()
