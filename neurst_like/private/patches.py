"""The table of the functions of Keras and TensorFlow that the step replaces, and why.

To find who replaces one, search for its name here. Methods that are replaced on a single optimizer
or variable, to shard it, are in `sharding.py`.
"""

import contextlib
import importlib
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras.src import backend
from keras.src.saving import saving_lib
from tensorflow.python.eager.polymorphic_function import concrete_function, polymorphic_function
from tensorflow.python.ops import control_flow_util_v2, gen_array_ops

from neurst_like.private.models import replaced, tensorflow_function

_RNN = importlib.import_module("keras.src.backend.tensorflow.rnn")  # A function hides its name.

Wrap = Callable[[Any], Any]
"""Takes the function that is there now, and gives the one to put in its place."""
Handler = Callable[..., Any]
"""Takes the function that it stands in for, and then the arguments of a call."""


class Patch(NamedTuple):
    """The place of one function."""

    owner: Any
    name: str

    def during(self, wrap: Wrap) -> contextlib.AbstractContextManager[None]:
        """Replaces it for the length of a block."""
        return replaced(self.owner, self.name, wrap(getattr(self.owner, self.name)))

    def in_this_thread(self, handler: Handler) -> contextlib.AbstractContextManager[None]:
        """For the length of a block, sends the calls of this thread alone to `handler`."""
        thread = threading.get_ident()

        def wrap(stock: Any) -> Any:
            @tf.autograph.experimental.do_not_convert
            def call(*arguments: Any, **options: Any) -> Any:
                if threading.get_ident() == thread:
                    return handler(stock, *arguments, **options)
                return stock(*arguments, **options)

            return call

        return self.during(wrap)

    def install(self, wrap: Wrap) -> None:
        """Replaces it for the rest of the process."""
        setattr(self.owner, self.name, wrap(getattr(self.owner, self.name)))


def instead(function: Callable[..., Any]) -> Handler:
    """The handler that calls `function`, and never the one that it stands in for."""
    return lambda _, *arguments, **options: function(*arguments, **options)


# While a model runs on a micro-batch. A stateless scope can't carry an assignment out of a branch,
# a loop or a `tf.function`, and a draw that has no seed would not follow the step's key.
COND = Patch(*tensorflow_function("cond"))
WHILE_LOOP = Patch(*tensorflow_function("while_loop"))
FUNCTION_CALL = Patch(polymorphic_function.Function, "__call__")
STATEFUL_SAMPLERS = {
    name: Patch(*tensorflow_function(name))
    for name in (
        *("random_standard_normal", "truncated_normal", "random_uniform", "random_uniform_int"),
        *("multinomial", "random_shuffle", "random_gamma", "random_poisson_v2"),
        *("sample_distorted_bounding_box_v2", "uniform_candidate_sampler"),
        *("log_uniform_candidate_sampler", "fixed_unigram_candidate_sampler"),
    )
}
GET_SEED = Patch(*tensorflow_function("get_seed"))
CONCRETE_CALL = Patch(concrete_function.ConcreteFunction, "_call_flat")
SEED_GENERATOR_NEXT = Patch(keras.random.SeedGenerator, "next")  # Only while an update is made.
GENERATOR_KEY = Patch(tf.random.Generator, "_prepare_key_counter")
GENERATOR_BINOMIAL = Patch(tf.random.Generator, "binomial")

# There, too, these draw each number from its coordinates. While a split table gets its initial
# values, they give one block of the whole draw.
STATELESS_SAMPLERS = {
    name: Patch(*tensorflow_function(name))
    for name in (
        *("stateless_random_normal_v2", "stateless_truncated_normal_v2"),
        *("stateless_random_uniform_v2", "stateless_random_uniform_int_v2"),
        *("stateless_random_uniform_full_int_v2", "stateless_multinomial"),
    )
}
GET_KEY_AND_COUNTER = Patch(*tensorflow_function("stateless_random_get_key_counter"))

# While a model's own step runs. Its variables are tensors then, which a tape would not watch, and
# its gradients and updates must be noted.
TAPE_ENTER = Patch(tf.GradientTape, "__enter__")
TAPE_WATCH = Patch(tf.GradientTape, "watch")
TAPE_WATCHED_VARIABLES = Patch(tf.GradientTape, "watched_variables")
TAPE_GRADIENT = Patch(tf.GradientTape, "gradient")
TAPE_JACOBIAN = Patch(tf.GradientTape, "jacobian")
# Also, for good, under scripts that reduce their own gradients: see `collectives/wrapping.py`,
# `compat/horovod/drift.py` and `compat/tf_distribute/optimizers.py`.
OPTIMIZER_APPLY = Patch(keras.Optimizer, "apply")  # And wherever an optimizer overrides it.

# While the step is traced: batch norm's groups and kernel, hints that rows are kept apart, and
# names that XLA's cache will know.
BATCH_NORM_CALL = Patch(keras.layers.BatchNormalization, "call")
TEXT_VECTORIZATION_CALL = Patch(keras.layers.TextVectorization, "call")
BATCH_GATHER_GRADIENT = Patch(*tensorflow_function("_BatchGatherGrad"))
CTC_LOSS = Patch(tf.nn, "ctc_loss")
CUDNN_CALLS = [Patch(_RNN, name) for name in ("_cudnn_lstm", "_cudnn_gru")]
FUNCTION_NAME = Patch(concrete_function, "_inference_name")
BRANCH_NAME = Patch(control_flow_util_v2, "unique_fn_name")
BRANCH_GRADIENT_NAME = Patch(control_flow_util_v2, "unique_grad_fn_name")

# Then too, on a CPU: checks of indices, which XLA would skip.
GATHER = Patch(gen_array_ops, "gather_v2")
GATHER_ND = Patch(gen_array_ops, "gather_nd")

# While exact mode's step is traced, so that its sums of floats keep their order.
CREATE_OP = Patch(tf.__internal__.FuncGraph, "_create_op_internal")

# In our own eager calls of a model: no `breakpoint()` stops, and after a NaN each layer is watched.
BREAKPOINT = Patch(sys, "breakpointhook")
LAYER_CALL = Patch(keras.Layer, "__call__")

# While a model is built or loaded with split tables, so that none is ever whole in memory.
EMBEDDING_ADD_WEIGHT = Patch(keras.layers.Embedding, "add_weight")
VARIABLE_INITIALIZE = Patch(backend.Variable, "_initialize")
FITS_IN_MEMORY = Patch(saving_lib, "is_memory_sufficient")

# From the first use of `sparse_updates` on: tables are read, saved and loaded by rows.
EMBEDDING_CALL = Patch(keras.layers.Embedding, "call")
EMBEDDING_SAVE = Patch(keras.layers.Embedding, "save_own_variables")
EMBEDDING_LOAD = Patch(keras.layers.Embedding, "load_own_variables")

# From the first use of `LoRA` on attention: the factors are two matrices. See `lora.py`.
EINSUM_KERNEL = Patch(keras.layers.EinsumDense, "kernel")
EINSUM_QUANTIZED_CALL = Patch(keras.layers.EinsumDense, "quantized_call")
EINSUM_SAVE = Patch(keras.layers.EinsumDense, "save_own_variables")

# Always, under Keras 3.15, which adds a column to a square matrix as if it were a row.
ADD = Patch(getattr(backend, "numpy", None), "add")  # Keras 3.16 has moved that module.
