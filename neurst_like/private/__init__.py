"""Every use of a private TensorFlow or Keras name. Each has a test in tests/private/."""

# ruff: noqa: F403
from neurst_like.private.broadcasting import *
from neurst_like.private.callbacks import *
from neurst_like.private.calls import *
from neurst_like.private.compiling import *
from neurst_like.private.dataset_graphs import *
from neurst_like.private.datasets import *
from neurst_like.private.distribute import *
from neurst_like.private.graphs import *
from neurst_like.private.keras2 import *
from neurst_like.private.lora import *
from neurst_like.private.models import *
from neurst_like.private.op_libraries import *
from neurst_like.private.optimizers import *
from neurst_like.private.sharding import *
from neurst_like.private.strategies import *
from neurst_like.private.sums import *
from neurst_like.private.tables import *
from neurst_like.private.tracing import *
