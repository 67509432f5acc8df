"""The settings of the step, which `Trainer` and `GradAccumModel` share."""

import dataclasses

from neurst_like.errors import ConfigError, require_kind, require_positive
from neurst_like.step.reducers.compression import Compression
from neurst_like.step.transforms.lora import LoRA
from neurst_like.step.transforms.pruning import Pruning

_MOST_MICRO_BATCHES = 1 << 16  # A step's input is held in memory, one array a micro-batch.
_SWITCHES = (
    "exact",
    "recompute",
    "run_eagerly",
    "shard_optimizer",
    "sparse_updates",
    "shard_embeddings",
)


@dataclasses.dataclass(frozen=True)
class StepOptions:
    """How a global batch becomes an update. docs/configuration.md describes each option."""

    micro_batch_size: int | None = None
    update_cycle: int | None = None
    batch_norm_size: int | None = None
    clip_norm: float | None = None
    clip_value: float | None = None
    freeze_variables: str | None = None
    exact: bool = False
    seed: int = 0
    pruning: Pruning | None = None
    compression: Compression | None = None
    bucket_megabytes: float = 4.0
    run_eagerly: bool = False
    shard_optimizer: bool = False
    sparse_updates: bool = False
    shard_embeddings: bool = False
    lora: LoRA | None = None
    recompute: bool = False

    def __post_init__(self) -> None:
        require_positive(
            True, micro_batch_size=self.micro_batch_size, update_cycle=self.update_cycle
        )
        require_positive(True, batch_norm_size=self.batch_norm_size)
        _require_few(self.update_cycle or 1, f"update_cycle = {self.update_cycle}")
        require_positive(False, clip_norm=self.clip_norm, clip_value=self.clip_value)
        require_positive(False, bucket_megabytes=self.bucket_megabytes or 0)
        require_kind("lora", self.lora, LoRA)
        require_kind("pruning", self.pruning, Pruning)
        require_kind("compression", self.compression, Compression, "PowerSGD")
        if self.compression and self.exact:
            raise ConfigError(
                f"compression = {self.compression} is lossy, so it can't go with exact = True. "
                "Turn one of them off."
            )
        if self.pruning and self.compression and not self.compression.shares_gradients:
            raise ConfigError(
                "Under local steps each replica would prune other weights. Use one or the other."
            )
        if self.shard_optimizer and self.compression and not self.compression.shares_gradients:
            raise ConfigError(
                "Under local steps each replica needs a whole optimizer of its own, so they can't "
                "go with shard_optimizer. Turn one of them off."
            )
        for name in _SWITCHES:
            if not isinstance(value := getattr(self, name), bool):
                raise ConfigError(f"{name} must be True or False, not {value!r}.")
        if self.shard_embeddings:
            object.__setattr__(self, "sparse_updates", True)
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**32:
            raise ConfigError(
                f"seed must be a whole number from 0 to 2**32 - 1, not {self.seed!r}."
            )
        if self.exact and not (self.micro_batch_size or self.update_cycle):
            raise ConfigError(
                "exact = True needs micro_batch_size (or update_cycle). By default there is one "
                "micro-batch a replica, so the replica count would change the rounding."
            )

    @property
    def bucket_bytes(self) -> float:
        return self.bucket_megabytes * 2**20

    @property
    def normalises_by_micro_batch(self) -> bool:
        """Whether batch norm takes each micro-batch's statistics, for want of `batch_norm_size`."""
        trains_apart = bool(self.compression and not self.compression.shares_gradients)
        is_cut = bool(self.micro_batch_size or self.update_cycle or trains_apart)
        return is_cut and self.batch_norm_size is None

    def check_batch_size(self, batch_size: int) -> None:
        """Refuses a global batch that `micro_batch_size` would cut into too many micro-batches."""
        if size := self.micro_batch_size:
            cause = f"micro_batch_size = {size} with a global batch of {batch_size:,}"
            _require_few(-(-batch_size // size), cause)


def _require_few(micro_batches: int, cause: str) -> None:
    if micro_batches > _MOST_MICRO_BATCHES:
        raise ConfigError(
            f"{cause} makes {micro_batches:,} micro-batches a step, and the limit is "
            f"{_MOST_MICRO_BATCHES:,}. Use larger micro-batches, or a smaller global batch."
        )
