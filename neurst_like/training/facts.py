"""What a run records of itself, for the ranks to compare and for a resume to be held to."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from neurst_like import private
from neurst_like.api.task import Objective
from neurst_like.checkpoints import configs, identity
from neurst_like.checkpoints.manager import RunFacts
from neurst_like.checkpoints.migrations import data_key
from neurst_like.step.keras_objective import KerasObjective
from neurst_like.step.learner import Learner, own_methods
from neurst_like.training.callbacks.runner import by_name, writes_files
from neurst_like.training.computation import graph_facts
from neurst_like.training.step_cache import CompiledStepCache


def run_facts(
    step_cache: CompiledStepCache,
    data: Mapping[str, Any],
    cut: Mapping[str, Any],
    arithmetic: Mapping[str, str],
    loss: Mapping[str, Any],
    settings: Mapping[str, Any],
) -> RunFacts:
    """Adds what the learner shows to what only the caller knows.

    Args:
        step_cache: With a step that has been traced.
        data: What fixes the examples of each step, by the words that a refusal uses.
        cut: How a step is cut into micro-batches, which only exact mode may not change.
        arithmetic: Settings, beside the step's options, that change the result.
        loss: What `loss_facts` gave.
        settings: What may change while the run lasts, but not once it has ended.
    """
    learner = step_cache.learner
    options = learner.options
    return RunFacts(
        identity={
            **(cut if options.exact else {}),
            "seed": options.seed,
            "sparse_updates": options.sparse_updates,
            "lora_alpha": options.lora and options.lora.alpha,
            **{data_key(words): value for words, value in data.items()},
            **identity.of_model(learner.model),
            **identity.of_optimizer(learner.optimizers),
            **loss,
        },
        arithmetic={
            **cut,
            **{name: getattr(options, name) for name in ("exact", "clip_norm", "clip_value")},
            "batch_norm_size": options.batch_norm_size,
            "recompute": options.recompute,  # Ops are then fused differently, and round so.
            **{name: repr(getattr(options, name)) for name in ("pruning", "compression")},
            **arithmetic,
            **identity.optimizer_settings(learner.optimizers),
        },
        conditions=identity.conditions(step_cache.current.uses_xla),
        learning_rate=identity.learning_rates(learner.optimizers),
        settings={**settings, "metrics": metric_names(learner)},
    )


def metric_names(learner: Learner) -> str:
    """Without the numbers that Keras adds to them as a process makes more."""
    return ", ".join(re.sub(r"_\d+$", "", name) for name in learner.logged_names())


def loss_facts(
    step_cache: CompiledStepCache, objective: Objective | None, class_weight: Any, saves: bool
) -> dict[str, Any]:
    """A collective: what is minimised. With no `objective`, that is as the model was compiled.

    The graphs are hashed only if the run `saves` checkpoints, since that takes a trace.
    """
    learner = step_cache.learner
    if objective is None and not own_methods(learner.model):
        terms = private.compiled_terms(learner.model)
        objective = KerasObjective(learner.model, terms["loss"], terms["loss_weights"], None, None)
    held = vars(objective or learner.model).values()
    given = [private.given_loss(value) for value in held if isinstance(value, keras.Loss)]
    facts = identity.of_loss([loss for loss, _ in given], [weights for _, weights in given])
    facts["loss/class_weight"] = repr(class_weight)
    graphs = graph_facts(learner, objective, step_cache.current.spec) if saves else {}
    # Ranks may differ in hardware, and any of them may write a checkpoint.
    return facts | learner.backend.peers.broadcast_object(graphs)


def callback_facts(callbacks: Sequence[keras.callbacks.Callback]) -> dict[str, Any]:
    """The callbacks that may act on training, and the numbers that they were made with."""
    acting = {name: each for name, each in by_name(callbacks).items() if not writes_files(each)}
    facts = {"callbacks": repr([type(callback).__name__ for callback in acting.values()])}
    for name, callback in acting.items():
        parameters = inspect.signature(type(callback).__init__).parameters.keys() - {"verbose"}
        given = {key: value for key, value in vars(callback).items() if key in parameters}
        numbers = {k: v for k, v in given.items() if k == "monitor" or isinstance(v, int | float)}
        if "min_delta" in numbers:  # Keras flips its sign on first use.
            numbers["min_delta"] = abs(numbers["min_delta"])
        facts |= configs.flat(numbers, f"callbacks/{name}/")
    return facts
