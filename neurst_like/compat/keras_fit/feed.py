"""`fit`'s feed: each batch of the user's data is a step, and an epoch is Keras's."""

import contextlib
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from neurst_like import private
from neurst_like.api.observer import Observer
from neurst_like.collectives.peers import CollectiveKind
from neurst_like.data.batches import CONTENT_FACT
from neurst_like.data.feed import BatchSpec, InputChunk
from neurst_like.data.order import scramble
from neurst_like.data.reading.epochs import Epochs
from neurst_like.data.reading.reader import BatchReader
from neurst_like.data.reading.rounds import Rounds
from neurst_like.step.learner import Learner
from neurst_like.training.feed import Feed
from neurst_like.training.startup import announced
from neurst_like.training.step_cache import CompiledStepCache


class KerasFeed(Feed):
    """Gives `epochs` of `data`. Making one is a collective.

    Steps are counted on from the optimizer's. The data's order and the model's randomness follow
    that count, so a second `fit` goes on from the first.

    Attributes:
        spec: What every micro-batch so far has fitted.
        cutting: How the first batch is cut.
    """

    def __init__(
        self, data: Epochs, epochs: range, step_cache: CompiledStepCache, observer: Observer
    ) -> None:
        self._data, self._learner = data, step_cache.learner
        self._backend, self._options = step_cache.learner.backend, step_cache.learner.options
        self._observer = observer
        self.step = self.epoch_start = self._backend.peers.broadcast_object(
            _steps_taken(step_cache.learner), 0, CollectiveKind.FIT
        )
        self.epoch = self._first_epoch = epochs.start
        self.goal = epochs.stop
        cut = (self._options.micro_batch_size, self._options.update_cycle)
        self._rounds = Rounds(data, self._backend, CollectiveKind.FIT, self._seed, *cut)
        self._options.check_batch_size(self._rounds.first_rows)
        self._rounds.use_spec(BatchSpec(self._rounds.first_micro_batch(), (0,)))
        self.spec, self.cutting = self._rounds.spec, self._rounds.cutting
        if data.reader.note and self._backend.topology.processes > 1 and not self._rounds.sharded:
            observer.notice(data.reader.note)
        step_cache.build(self._rounds.first_examples, self.cutting.rows, "training", observer)
        self.epoch_length = self._rounds.length
        self._ran_out = False
        self._rows: dict[int, int] = {}  # Of each step of the latest chunk, in this process.

    def restart_on(self, data: Epochs) -> bool:
        """A collective: takes another lone batch of the same shapes, if `data` is that everywhere.

        That is quicker than making a feed, which takes as long as a small model's step.
        """
        old, new = self._data.reader, data.reader
        mine = isinstance(old, BatchReader) and old.is_like(new), _steps_taken(self._learner)
        everyone = self._backend.peers.all_gather_object(mine, CollectiveKind.FIT)
        if not all(are_alike for are_alike, _ in everyone):
            return False
        self._data = data
        self.step = self.epoch_start = everyone[0][1]
        return True

    @property
    def finished(self) -> bool:
        return self.epoch >= self.goal or self._ran_out

    def rest_of_epoch(self, steps_per_call: int | None) -> Generator[InputChunk, None, None]:
        steps = ([batch] for batch in self._data.read(self._seed))
        chunks = self._rounds.chunks(steps, self.step, self._options.seed, steps_per_call)
        with contextlib.closing(chunks):
            for chunk, rows in chunks:
                self._rows, self.spec = dict(enumerate(rows, chunk.first)), chunk.spec
                yield chunk

    def identity(self) -> dict[str, Any]:
        """What a resume must find unchanged, as far as it is known before the data is read."""
        with announced(self._observer, "hashing the training data"):
            content = self._data.reader.content_digest()
        # The chief's: if the ranks' pipelines differ, its batches are the ones that are used.
        content = self._backend.peers.broadcast_object(content, 0, CollectiveKind.FIT)
        facts = {"length of an epoch": self.epoch_length}
        return facts | ({CONTENT_FACT: content} if content else {})

    def next_epoch(self) -> None:
        if not self.batch:
            self._ran_out = True
            self._observer.warn("The training data has run out, so training ends here.")
        super().next_epoch()

    def examples(self, first_step: int, end_step: int) -> int:
        return sum(self._rows[step] for step in range(first_step, end_step))

    def locate(self, step: int, rows: Sequence[int]) -> tuple[Sequence[int], str]:
        batch = step - self.epoch_start
        if (numbers := self._data.example_numbers(batch)) is None:
            return rows, f"batch {batch} in epoch {self.epoch + 1}"
        return sorted(numbers[list(rows)].tolist()), "the training data"

    def state(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "epoch_start": self.epoch_start,
            "shapes": self.spec.shapes,
            "data": self._data.state(self.epoch - self._first_epoch, self.batch),
            "first_epoch": self._first_epoch,
        }

    def restore(self, step: int, state: Mapping[str, Any]) -> None:
        self.step, self.epoch, self.epoch_start = step, state["epoch"], state["epoch_start"]
        self._first_epoch = state["first_epoch"]
        self.spec = self._rounds.spec = self.spec.widened(state["shapes"])
        self._data.tick = self._observer.tick
        with announced(self._observer, "reading the training data up to where it stopped"):
            found = self._data.restore(state["data"])
        self._rounds.check_resume(found, self._observer, "backup_dir")

    @property
    def _seed(self) -> int:
        return int(scramble(self._options.seed, self.epoch_start)[0])


def _steps_taken(learner: Learner) -> int:
    """The least of the optimizers' counts: a GAN may update its critic several times a step."""
    counts = map(private.gradients_applied, learner.optimizers.values())
    return min(filter(None, counts), default=0)
