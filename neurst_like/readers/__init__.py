"""Files, as people save them, read as sources. Imports no TensorFlow.

Only the names listed here are public.
"""

from neurst_like.readers.arrays import read_npz
from neurst_like.readers.combine import hold_out, mix
from neurst_like.readers.images import ImageSource
from neurst_like.readers.layouts import read_images
from neurst_like.readers.masks import read_segmentation
from neurst_like.readers.schema import TableSchema
from neurst_like.readers.tables import read_table
from neurst_like.readers.text import read_parallel_text, read_text
from neurst_like.readers.tfrecords import read_tfrecords
from neurst_like.readers.tokens import tokenize, train_vocabulary

__all__ = [
    "ImageSource",
    "TableSchema",
    "hold_out",
    "mix",
    "read_images",
    "read_npz",
    "read_parallel_text",
    "read_segmentation",
    "read_table",
    "read_text",
    "read_tfrecords",
    "tokenize",
    "train_vocabulary",
]
