"""The loop under both `Trainer.train` and `GradAccumModel.fit`.

Every rank runs it, and takes each decision from values that all ranks share.
"""

import contextlib
import copy
import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from neurst_like.api.observer import Observer
from neurst_like.checkpoints.format import Checkpoint
from neurst_like.checkpoints.manager import CheckpointManager
from neurst_like.checkpoints.state import require_equal_on_all_replicas
from neurst_like.cluster import memory
from neurst_like.data.feed import InputChunk
from neurst_like.errors import NotFiniteError, Stopped
from neurst_like.step.step import Outcome, Stop
from neurst_like.step.transforms.patterns import base_of
from neurst_like.training.callbacks.retracing import Retracer
from neurst_like.training.callbacks.runner import Callbacks, Logs
from neurst_like.training.facts import metric_names
from neurst_like.training.feed import Feed
from neurst_like.training.progress.clock import Clock
from neurst_like.training.progress.goodput import Goodput
from neurst_like.training.progress.summaries import Summaries
from neurst_like.training.progress.timing import Speed
from neurst_like.training.recovery.survivor import LoopState, Survivor
from neurst_like.training.startup import announced
from neurst_like.training.step_cache import CompiledStepCache
from neurst_like.training.stopping import Stopping

# Python gets control back this often, to show progress and to hear of a signal.
_CALL_SECONDS = 0.2


@dataclasses.dataclass(frozen=True)
class Cadence:
    """When the loop does something besides training. None is never."""

    summary_steps: int | None = None
    checkpoint_steps: int | None = None
    checkpoint_each_epoch: bool = False

    def steps_to_pause(self, step: int) -> list[int]:
        periods = filter(None, (self.summary_steps, self.checkpoint_steps))
        return [period - step % period for period in periods]


@dataclasses.dataclass
class Loop:
    """Call `begin`, `run` and `finish`, in that order.

    Attributes:
        step_cache: The compiled step.
        feed: The batches, and the run's place in them.
        cadence: When to summarise and to save.
        validate: Scores the model between the callbacks' test hooks, as `Evaluation.scored` does.
            It gives nothing if this epoch has no validation.
        callbacks: The user's.
        summaries: The running loss and metrics.
        observer: Hears of progress, and asks for a stop on a signal.
        checkpoints: None if nothing is saved.
        how_to_resume: The advice that follows a stop by a signal.
        notes: Facts of the caller's own for each checkpoint.
        goodput: Counts from when the caller began.
        clock: Says when the time has come to save or to stop.
    """

    step_cache: CompiledStepCache
    feed: Feed
    cadence: Cadence
    validate: Callable[[Callbacks], contextlib.AbstractContextManager[Logs]]
    callbacks: Callbacks
    summaries: Summaries
    observer: Observer
    checkpoints: CheckpointManager | None = None
    how_to_resume: str = ""
    notes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    goodput: Goodput = dataclasses.field(default_factory=Goodput)
    clock: Clock = dataclasses.field(default_factory=Clock)

    def __post_init__(self) -> None:
        self.speed = Speed()
        self._survivor = Survivor()
        self._saved_step = -1
        self._save_from: int | None = None  # The ranks have agreed to save once they reach it.
        self._in_epoch = False
        self._validation: Logs | None = None  # Of the current weights, if they have had one.
        self._logs: Logs = {}  # Of the last epoch that ended.
        self._retracer = Retracer(self.step_cache, self.observer)
        backend = self.step_cache.learner.backend
        self._stopping = Stopping(backend, self.observer, self.callbacks, self.clock, self.speed)

    def begin(self, found: Checkpoint | None) -> None:
        """Starts the callbacks, and goes on from `found`, whose variables are loaded already."""
        self.step_cache.follow_layer_state()
        if found is None or self.checkpoints is None:
            self._begin_callbacks(resuming=False)
            self._retracer.retrace()
            return
        self.feed.restore(found.step, found.facts["position"])
        if epoch := found.facts.get("epoch"):  # Its last step may be taken, and its end to come.
            self.feed.epoch, self.feed.epoch_start = epoch
        self._saved_step = found.step
        # What these hooks do to the variables, such as decay the rate, is in the checkpoint.
        with self.checkpoints.variables.unchanged():
            self.checkpoints.set_configured_rates()  # A callback may note the rate that it finds.
            self._begin_callbacks(resuming=True)
        with self.checkpoints.variables.unchanged():
            if self.feed.batch or found.facts.get("in_epoch"):
                self._begin_epoch()
        self.callbacks.restore(found.facts["callbacks"], found.arrays)
        self.callbacks.stop_training = found.facts["stopped_short_of"] == self.feed.goal
        self._retracer.restore(found.facts.get("edits"))
        self.speed.earlier = found.facts["examples_per_second"]
        self.goodput.restore(found.facts.get("goodput"))
        self.clock.earlier_seconds = found.facts.get("elapsed_seconds", 0.0)
        self.step_cache.current.restore(found.arrays)
        metrics = metric_names(self.step_cache.learner)
        if found.facts["settings"].get("metrics", metrics) == metrics:  # Else the sums are others'.
            self.summaries.restore(found.arrays)

    def run(self) -> Stop | None:
        """Trains to the feed's goal, or until a callback stops it. Raises `Stopped` on a signal."""
        if self.checkpoints:
            self.checkpoints.variables.separate()
            self._survivor = Survivor.of(
                self.checkpoints, self.step_cache, self.callbacks, self._state
            )
        try:
            with self._survivor.training():
                stop = self._train()
        except NotFiniteError as error:
            if error.rows:
                error.name_examples(*self.feed.locate(error.step - 1, error.rows))
            self._wait_for_saves()  # The first rank to leave would end the job, and any save.
            if not self._is_ended_by_callback(error):
                raise
            return Stop.CALLBACK
        self._save()
        self._wait_for_saves()
        if stop is Stop.SIGNAL:
            peers = self.step_cache.learner.backend.peers
            raise self.stopped(peers.broadcast_object(self._stopping.is_out_of_time))
        # After the last checkpoint: a run that is later extended must not have seen this.
        if self._in_epoch and self.feed.batch:
            self._end_epoch()
        return stop

    def finish(self) -> None:
        """Puts an optimizer's averaged weights in place, ends the callbacks, compares the ranks."""
        if self.speed.steps or self._saved_step > 0:  # Before any step, there is no average.
            self.step_cache.learner.finalize()
        self.callbacks.hooks.on_train_end(self._logs)
        if self.checkpoints:
            self.checkpoints.wait()
        learner = self.step_cache.learner
        base = set(map(id, base_of(learner.model.weights)))
        changing = (weight for weight in learner.model.weights if id(weight) not in base)
        require_equal_on_all_replicas(changing, learner.backend)

    def stopped(self, out_of_time: bool = False) -> Stopped:
        cause = "max_minutes" if out_of_time else "a signal"
        return Stopped(
            f"Stopped by {cause} at step {self.feed.step}, with a checkpoint saved. "
            f"{self.how_to_resume}"
        )

    def validation(self) -> Logs:
        """The scores of the current weights, which are computed and reported only once."""
        if self._validation is None:
            self.step_cache.current.settle()
            with self.validate(self.callbacks) as scores:
                self.summaries.write(self.feed.step, self._pace(), scores)
                if self.checkpoints:
                    self.checkpoints.offer(self.feed.step, self.summaries.logs(scores))
            self._validation = scores
        return self._validation

    def _begin_callbacks(self, resuming: bool) -> None:
        if not (self.checkpoints and self.checkpoints.saves):
            self.callbacks.begin(resuming, None)
            return
        variables = self.checkpoints.variables
        saved = [*variables.model.weights, *variables.named.values()]
        self.callbacks.begin(resuming, saved, self.step_cache.current.other_variables)
        self.callbacks.require_savable()

    def _train(self) -> Stop | None:
        feed, stop = self.feed, self._stopping.agreed()
        while stop is None and not feed.finished:
            if not self._in_epoch:
                self._begin_epoch()
            if (stop := self._rest_of_epoch()) is not None:
                self.callbacks.stop_training |= stop is Stop.CALLBACK
            elif feed.finished and feed.batch != feed.epoch_length:
                with self._survivor.holding():
                    self.validation()  # The run ends inside an epoch.
            else:
                with self._survivor.holding():
                    self._end_epoch()
                    stop = self._stopping.agreed()
                if self.cadence.checkpoint_each_epoch or self._is_save_due():
                    self._save()
        return None if feed.finished else stop

    def _is_ended_by_callback(self, error: NotFiniteError) -> bool:
        """A collective: shows callbacks a NaN loss, and ends the epoch if one then asks to stop."""
        self.feed.step, self._validation = error.step, None
        unknown = dict.fromkeys(self.step_cache.learner.logged_names(), math.nan)
        logs = unknown | self.summaries.epoch_values() | {"loss": math.nan}
        is_shown = self.callbacks.after_failed_step(self.feed.batch - 1, logs)
        if not is_shown or self._stopping.agreed() is not Stop.CALLBACK:
            return False
        self.observer.warn(str(error))
        self._end_epoch(logs)
        return True

    def _rest_of_epoch(self) -> Stop | None:
        with contextlib.closing(self.feed.rest_of_epoch(self.callbacks.train_interval)) as chunks:
            while True:
                asked = time.perf_counter()
                with self._survivor.idle():
                    if (chunk := next(chunks, None)) is None:
                        return None
                waited = time.perf_counter() - asked
                self.step_cache.step(chunk.spec, chunk.cutting, self.observer)
                while self.feed.step < chunk.end:
                    if (stop := self._take_steps(chunk, waited)) is not None:
                        return stop
                    waited = 0.0

    def _take_steps(self, chunk: InputChunk, input_seconds: float) -> Stop | None:
        """Makes one call of the compiled step, which takes as many steps as it may."""
        self._survivor.compare_if_due(self.feed.step)
        feed, request = self.feed, self._stopping.request()
        if request is None:
            self.callbacks.before_steps(feed.batch)
        elif self.step_cache.learner.backend.topology.processes == 1:
            return request  # Otherwise the step tells the other ranks, and is not applied.
        self._retracer.before_step()
        started = time.perf_counter()
        outcome = self._call_step(chunk, self._pause_request() if request is None else request)
        if outcome.stop is Stop.CALLBACK and self._retracer.retrace():
            started = time.perf_counter()
            outcome = self._call_step(chunk, request)
        if outcome.stop is Stop.SAVE:
            # The batch hooks have announced the next step, so the save must come after it.
            self._save_from = feed.step + outcome.steps + 1
            outcome = Outcome(outcome.steps) if outcome.steps else self._call_step(chunk, request)
        if not self.speed.steps:
            memory.release_freed()  # What the compilers used, which no later step needs.
        if outcome.steps:
            seconds = time.perf_counter() - started + input_seconds
            feed.step += outcome.steps
            examples = feed.examples(feed.step - outcome.steps, feed.step)
            self.speed.add(outcome.steps, examples, seconds, input_seconds)
            self._after_steps()
        return outcome.stop

    def _call_step(self, chunk: InputChunk, request: Stop | None) -> Outcome:
        step = self.feed.step
        most = self.callbacks.train_interval or self.speed.steps_in(_CALL_SECONDS)
        pauses = [*self.cadence.steps_to_pause(step), *self._survivor.steps_to_pause(step)]
        if self._save_from and not self.callbacks.train_interval:  # Hooks keep their own steps.
            pauses.append(self._save_from - step)
        steps = min(most, chunk.end - step, *pauses)
        begin = step - chunk.first
        with (
            announced(None if self.speed.steps else self.observer, "compiling the step"),
            self._survivor.stepping(chunk.first, begin),
        ):
            return self.step_cache.current.run(
                chunk.blocks, begin, begin + steps, chunk.first, request, self._all_pause_here()
            )

    def _all_pause_here(self) -> bool:
        """Whether all ranks are between calls here. At other steps, some may be inside one."""
        is_start = not (self.speed.steps and self.feed.batch)
        has_batch_hooks = bool(self.callbacks.train_interval)
        return is_start or has_batch_hooks or self._due(self.cadence.summary_steps)

    def _after_steps(self) -> None:
        feed, self._validation = self.feed, None
        if self.checkpoints:
            self.checkpoints.check()
        self.summaries.show_progress(feed.step, self.speed.rate)
        self.callbacks.after_steps(feed.batch - 1, self.summaries.epoch_values)
        if feed.batch == feed.epoch_length or feed.finished:
            return  # This step's summary and checkpoint come after its validation.
        if self._due(self.cadence.summary_steps):
            self.summaries.write(feed.step, self._pace(), {})
        if self._is_save_due():
            self._save()

    def _pace(self) -> Logs:
        clock, speed = self.clock, self.speed
        return {"examples_per_second": speed.rate, "elapsed_seconds": clock.elapsed_seconds}

    def _is_save_due(self) -> bool:
        is_agreed = self._save_from is not None and self.feed.step >= self._save_from
        return is_agreed or self._due(self.cadence.checkpoint_steps)

    def _due(self, period: int | None) -> bool:
        return period is not None and self.feed.step % period == 0

    def _pause_request(self) -> Stop | None:
        """Why this rank wants all to pause, if it does: tracing and saving are collectives."""
        if self.step_cache.is_stale:
            return Stop.CALLBACK
        return Stop.SAVE if self._save_from is None and self.clock.is_save_due else None

    def _begin_epoch(self) -> None:
        self._in_epoch = True
        self.step_cache.learner.begin_metrics()
        self.callbacks.hooks.on_epoch_begin(self.feed.epoch)

    def _end_epoch(self, replaced: Logs | None = None) -> None:
        self._in_epoch = False
        self._logs = self.summaries.end_epoch(self.validation()) | (replaced or {})
        self.callbacks.end_epoch(self.feed.epoch, self._logs)
        self.feed.next_epoch()

    def _save(self) -> None:
        if not self.checkpoints or self._saved_step == self.feed.step:
            return
        self._saved_step, self._save_from = self.feed.step, None
        step = self.step_cache.current
        step.settle()
        state = self._state()
        with self._survivor.idle():
            self.checkpoints.save(state.step, state.facts, state.arrays | step.state())
        self.clock.note_save()

    def _state(self, step: int | None = None) -> LoopState:
        """The loop's part of a checkpoint, now or at a `step` of the call that is under way."""
        feed = copy.copy(self.feed)
        feed.step = feed.step if step is None else step
        callbacks, arrays = self.callbacks.state()
        facts = {
            **self.notes,
            "callbacks": callbacks,
            "position": feed.state(),
            "edits": self._retracer.state(),
            "in_epoch": self._in_epoch,
            "stopped_short_of": self.feed.goal if self.callbacks.stop_training else None,
            **self._pace(),
            "goodput": self.goodput.state(self.speed),
        }
        if self._in_epoch and feed.batch == feed.epoch_length:
            facts["epoch"] = [feed.epoch, feed.epoch_start]
        return LoopState(feed.step, facts, arrays | self.summaries.state())

    def _wait_for_saves(self) -> None:
        if self.checkpoints:
            self.checkpoints.wait()
            self.step_cache.learner.backend.barrier()
