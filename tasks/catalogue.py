"""The names that gin knows the ready-made tasks by. Each is public, with all its arguments."""

from collections.abc import Callable
from typing import Any

from neurst_like.tasks.autoencoder import AutoencoderTask
from neurst_like.tasks.classification import ImageClassificationTask
from neurst_like.tasks.finetune import FineTuneTask
from neurst_like.tasks.image_models import conv_net, resnet, unet
from neurst_like.tasks.images import ImageData
from neurst_like.tasks.masked_lm import MaskedLMTask
from neurst_like.tasks.segmentation import SegmentationTask
from neurst_like.tasks.table import TableTask
from neurst_like.tasks.transformer import Transformer
from neurst_like.tasks.translation import TranslationTask

GIN_NAMES: tuple[Callable[..., Any], ...] = (
    AutoencoderTask,
    FineTuneTask,
    ImageClassificationTask,
    ImageData,
    MaskedLMTask,
    SegmentationTask,
    TableTask,
    Transformer,
    TranslationTask,
    conv_net,
    resnet,
    unet,
)
