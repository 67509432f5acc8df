"""The names that gin knows the ready-made tasks by. Each is public, with all its arguments."""

from collections.abc import Callable
from typing import Any

from neurst_like.tasks.images.autoencoder import AutoencoderTask
from neurst_like.tasks.images.base import ImageData
from neurst_like.tasks.images.classification import ImageClassificationTask
from neurst_like.tasks.images.finetune import FineTuneTask
from neurst_like.tasks.images.gan import digits_gan
from neurst_like.tasks.images.models import conv_net, resnet, unet
from neurst_like.tasks.images.segmentation import SegmentationTask
from neurst_like.tasks.pretrained.causal_lm import CausalLMTask
from neurst_like.tasks.pretrained.classification import TextClassificationTask
from neurst_like.tasks.pretrained.embedding import EmbeddingTask
from neurst_like.tasks.recommender.task import RecommenderTask
from neurst_like.tasks.speech.augment import SpecAugment
from neurst_like.tasks.speech.model import SpeechEncoder
from neurst_like.tasks.speech.task import SpeechTask
from neurst_like.tasks.tables.task import TableTask
from neurst_like.tasks.text.masked_lm import MaskedLMTask
from neurst_like.tasks.text.transformer import Transformer
from neurst_like.tasks.text.translation import TranslationTask

GIN_NAMES: tuple[Callable[..., Any], ...] = (
    AutoencoderTask,
    CausalLMTask,
    EmbeddingTask,
    FineTuneTask,
    ImageClassificationTask,
    ImageData,
    MaskedLMTask,
    RecommenderTask,
    SegmentationTask,
    SpecAugment,
    SpeechEncoder,
    SpeechTask,
    TableTask,
    TextClassificationTask,
    Transformer,
    TranslationTask,
    conv_net,
    digits_gan,
    resnet,
    unet,
)
