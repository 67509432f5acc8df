"""Scores a model on every example once, under both `Trainer` and `GradAccumModel`.

Whole batches are dealt to the replicas, which score them alone. The ranks meet only to compare
what they have read, and to add up.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator

import keras

from neurst_like.api.observer import Observer
from neurst_like.api.source import Batch
from neurst_like.collectives.peers import CollectiveKind
from neurst_like.data.reading.epochs import Epochs
from neurst_like.data.reading.rounds import Dealt, Rounds
from neurst_like.errors import ConfigError
from neurst_like.step.evaluator import Scores
from neurst_like.training.callbacks.runner import Callbacks, Logs
from neurst_like.training.step_cache import CompiledStepCache


class Evaluation:
    """Making one and scoring with it are collectives.

    Args:
        step_cache, observer: The job's.
        data: The batches to score.
        cut: The size and the number of a batch's micro-batches. By default, those of training.
        split: What a message calls the data.
        examples: What to try the model on, if not the data's first.
        more: Gives further scores, which the callbacks get with the rest.
        keeps_assignments: Whether a weight that the model assigns as it is scored keeps its new
            value afterwards, as in Keras.

    Attributes:
        length: The number of batches, if that is known.
    """

    def __init__(
        self,
        step_cache: CompiledStepCache,
        data: Epochs,
        observer: Observer,
        cut: tuple[int | None, int | None] | None = None,
        split: str = "evaluation",
        examples: Batch | None = None,
        more: Callable[[], Logs] = dict,
        keeps_assignments: bool = True,
    ) -> None:
        self._keeps_assignments = keeps_assignments
        self._step_cache, self._observer, self._more = step_cache, observer, more
        self._backend, options = step_cache.learner.backend, step_cache.learner.options
        cut = cut or (options.micro_batch_size, options.update_cycle)
        self._rounds = Rounds(data, self._backend, CollectiveKind.EVALUATE, 0, *cut)
        self.length = self._rounds.length
        examples = self._rounds.first_examples if examples is None else examples
        step_cache.build(examples, self._rounds.first_rows, split, observer)

    def __call__(self, callbacks: Callbacks | None = None) -> Logs:
        with self.scored(callbacks) as logs:
            return logs

    @contextlib.contextmanager
    def scored(self, callbacks: Callbacks | None) -> Iterator[Logs]:
        """Gives the scores. `on_test_end` follows the block, so in it the weights are those scored.

        That matters where a callback swaps them, as `SwapEMAWeights` does.
        """
        hooks = callbacks.hooks if callbacks else keras.callbacks.CallbackList()
        interval, done = callbacks.test_interval if callbacks else None, 0
        if callbacks:
            hooks.model.stop_evaluating = False
        hooks.on_test_begin()
        evaluator = self._step_cache.evaluator(self._rounds.spec, self._rounds.scoring_cutting)
        total = evaluator.new_total()
        self._step_cache.learner.begin_metrics()
        if total.is_sequential and self._rounds.sharded:
            raise ConfigError(
                "A metric's state, or a weight that the model assigns as it is scored, depends on "
                "the order of all batches, so it can't be computed from shards. Give every rank "
                "the whole of the evaluation data."
            )
        rounds = self._rounds.whole_batches(interval, self._backend.size, total.is_sequential)
        with contextlib.closing(rounds):
            for count, own in rounds:
                hooks.on_test_batch_begin(done)
                self._add(own, total)
                done += count
                so_far = evaluator.finish(total).logs() if interval else {}
                hooks.on_test_batch_end(done - 1, so_far)
                if interval and self._is_stopped(hooks.model):
                    break
        if not done:
            raise ConfigError("The evaluation data has run out. A generator is read only once.")
        totals = evaluator.finish(total)
        totals.leave_in_metrics()
        if not self._keeps_assignments:
            total.undo_assignments()
        logs = totals.logs() | self._more()
        yield logs
        if callbacks:
            hooks.on_test_end(logs)

    def _is_stopped(self, model: keras.Model) -> bool:
        """A collective: whether a callback on any rank has set `stop_evaluating`."""
        mine = bool(model.stop_evaluating)
        return any(self._backend.peers.all_gather_object(mine, CollectiveKind.EVALUATE))

    def _add(self, batches: Iterable[Dealt], total: Scores) -> None:
        for evaluator, alike in itertools.groupby(
            batches, lambda batch: self._step_cache.evaluator(batch.spec, batch.cutting)
        ):
            numbered = [(batch.number, batch.micro_batches) for batch in alike]
            evaluator.add(numbered, total, self._observer.tick)
