"""Learning-rate schedules that Keras lacks. They count steps, so no replica count changes them."""

from typing import Any

import keras
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from neurst_like.errors import ConfigError, require_positive


@keras.saving.register_keras_serializable("neurst_like")
class WarmUp(LearningRateSchedule):
    """A rate or a schedule, scaled by a factor that climbs to 1 over the first `steps` steps."""

    def __init__(self, schedule: float | LearningRateSchedule, steps: int) -> None:
        require_positive(True, **{"WarmUp.steps": steps or 0})
        if not isinstance(schedule, int | float | LearningRateSchedule):
            raise ConfigError(
                f"WarmUp.schedule = {schedule!r} is neither a number nor a schedule. In gin, "
                "write @keras.optimizers.schedules.CosineDecay(), with the brackets."
            )
        self.schedule = schedule
        self.steps = steps

    def __call__(self, step: Any) -> Any:
        rate = self.schedule(step) if callable(self.schedule) else self.schedule
        climbed = ops.minimum(1.0, (ops.cast(step, "float32") + 1) / self.steps)
        return ops.cast(rate, "float32") * climbed

    def get_config(self) -> dict[str, Any]:
        return {"schedule": keras.saving.serialize_keras_object(self.schedule), "steps": self.steps}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "WarmUp":
        return cls(keras.saving.deserialize_keras_object(config["schedule"]), config["steps"])


@keras.saving.register_keras_serializable("neurst_like")
class InverseSquareRoot(LearningRateSchedule):
    """Climbs to `peak` over `warmup_steps`, and then falls as one over the step's square root."""

    def __init__(self, peak: float, warmup_steps: int) -> None:
        require_positive(False, **{"InverseSquareRoot.peak": peak or 0})
        require_positive(True, **{"InverseSquareRoot.warmup_steps": warmup_steps or 0})
        self.peak = peak
        self.warmup_steps = warmup_steps

    def __call__(self, step: Any) -> Any:
        progress = (ops.cast(step, "float32") + 1) / self.warmup_steps
        return self.peak * ops.minimum(progress, ops.rsqrt(progress))

    def get_config(self) -> dict[str, Any]:
        return {"peak": self.peak, "warmup_steps": self.warmup_steps}
