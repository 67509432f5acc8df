"""Every preprocessing and augmentation layer, as a part of the model."""

import keras
import numpy as np
from conformance.branches import as_given, each, made, public_layers, side_by_side
from conformance.case import Case, Family, floats, integers
from keras import layers, ops

IMAGES = integers(256, 6, 6, 3).astype("float32")
IDS, WORDS = integers(6, 3), ["cat", "dog", "eel", "fox", "gnu"]
TOKENS = np.array([*WORDS, ""], object)[IDS]
TEXTS = np.array(
    [" ".join(row[: 1 + i % 3]).title() + " cow!" for i, row in enumerate(TOKENS)], object
)
_IDF = {"output_mode": "tf_idf", "idf_weights": [0.5, 0.2, 0.9]}


def _then(after, branches):
    return {name: lambda x, branch=branch: after(branch(x)) for name, branch in branches.items()}


def _on_images(label, branches, **fields):
    scaled = _then(lambda pixels: pixels / 64 - 2, branches)
    return side_by_side(label, IMAGES, scaled, as_given, **fields)


def _augmenting(branches, **fields):
    """Unbroken, since a resume would build these large graphs twice."""
    return _on_images("in training", branches, is_random=True, resumes=False, **fields)


def _embedded(ids):
    vectors = layers.Embedding(12, 2, "random_normal", mask_zero=True)(ids)
    return layers.GlobalAveragePooling1D()(vectors)


def _adapted(layer, data):
    layer.adapt(data)
    return layer


def _crossed(**options):
    return lambda x: layers.HashedCrossing(5, **options)((x[:, :1], x[:, 1:2]))


def _vectorized(**options):
    return made("TextVectorization", vocabulary=WORDS[:3], **options)


def _with_boxes(name, *arguments):
    """The boxes' corners are made from the image, so that each example has its own."""

    def branch(x):
        corners = x[:, 0, :3, :2] / 128
        boxes = {"boxes": ops.concatenate([corners, corners + 3], -1), "labels": x[:, 1, :3, 0]}
        layer = getattr(layers, name)(*arguments, bounding_box_format="xyxy")
        return 32 * layer({"images": x, "bounding_boxes": boxes})["bounding_boxes"]["boxes"]

    return branch


def _with_labels(name):
    return lambda x: getattr(layers, name)()({"images": x, "labels": x[:, 0, 0]})["labels"]


_SOUND = {
    "MelSpectrogram": lambda x: layers.MelSpectrogram(16, 8, num_mel_bins=3, top_db=20)(x) / 10,
    "STFTSpectrogram": lambda x: layers.STFTSpectrogram("magnitude", 16, 8, window=None)(
        x[..., None]
    ),
}
_NUMBERS = {
    "Normalization": lambda x: _adapted(layers.Normalization(), floats(3) * 2 + 1)(x),
    "Discretization": lambda x: _embedded(layers.Discretization([-1.0, 0.0, 1.0])(x)),
    "Discretization counts": made("Discretization", [-1.0, 0.0, 1.0], output_mode="count"),
    "Rescaling": made("Rescaling", 0.5, 1.0),
}
_CATEGORIES = {
    "CategoryEncoding": made("CategoryEncoding", 6),
    "CategoryEncoding counts": made("CategoryEncoding", 6, "count"),
    "CategoryEncoding one hot": made("CategoryEncoding", 6, "one_hot"),
    "Hashing": lambda x: _embedded(layers.Hashing(7, mask_value=0)(x)),
    "HashedCrossing": _crossed(output_mode="one_hot"),
    "IntegerLookup": made("IntegerLookup", vocabulary=[1, 2, 4], **_IDF),
}
_SPARSE = {
    "IntegerLookup": made("IntegerLookup", vocabulary=[1, 2], output_mode="count", sparse=True),
    "Hashing": made("Hashing", 4, output_mode="count", sparse=True),
}
_STRINGS = {
    "StringLookup": lambda x: _embedded(_adapted(layers.StringLookup(mask_token=""), TOKENS)(x)),
    "StringLookup multi hot": made("StringLookup", vocabulary=WORDS[:3], output_mode="multi_hot"),
    "Hashing": made("Hashing", 4, salt=3, output_mode="count"),
}
_TEXTS = {
    "TextVectorization": lambda x: _embedded(_vectorized()(x)),
    "TextVectorization of one length": lambda x: _embedded(
        _vectorized(output_sequence_length=2)(x)
    ),
    "TextVectorization tf idf": _vectorized(ngrams=2, **_IDF),
}
_SIZES = {
    "CenterCrop": made("CenterCrop", 4, 3),
    "Resizing": made("Resizing", 4, 3, antialias=True),
    "Resizing cropped": made("Resizing", 4, 3, "bicubic", crop_to_aspect_ratio=True),
    "Resizing padded": made("Resizing", 4, 3, "nearest", pad_to_aspect_ratio=True),
    "AutoContrast": made("AutoContrast"),
    "MaxNumBoundingBoxes": _with_boxes("MaxNumBoundingBoxes", 2),
}
_CLAHE = each("ContrastLimitedAdaptiveHistogramEqualization", tile_grid_size=(2, 2))


def _cropped(x):
    """Pooled, since Keras crops only in training."""
    return layers.GlobalAveragePooling2D()(layers.RandomCrop(3, 3)(x))


def _pipeline(x):
    return layers.Pipeline([layers.RandomFlip("vertical"), layers.Rescaling(0.5)])(x)


def _longest_text():
    """The padding is not masked, so the longest text of the whole batch shows in every example."""
    stack = [layers.TextVectorization(vocabulary=WORDS), layers.Embedding(8, 2, "random_normal")]
    stack += [layers.GlobalAveragePooling1D(), layers.Dense(2)]
    return keras.Sequential([keras.Input([], dtype="string"), *stack])


CASES = [
    side_by_side("plain", floats(3), _NUMBERS, as_given),
    side_by_side("plain", IDS, _CATEGORIES, as_given),
    side_by_side("sparse", IDS, _then(lambda x: layers.Dense(2)(x), _SPARSE), as_given),
    side_by_side("on strings", TOKENS, _STRINGS, as_given),
    side_by_side("plain", TEXTS, _TEXTS, as_given),
    Case("TextVectorization unmasked", model=_longest_text, data=lambda: (TEXTS, floats(2))),
    side_by_side("plain", floats(32), _SOUND),
    _on_images("plain", _SIZES),
    _on_images("plain", each("Equalization", bins=16)),
    _on_images("plain", _CLAHE),
    _augmenting(each("RandomBrightness RandomContrast RandomColorDegeneration RandomInvert", 0.5)),
    _augmenting(each("RandomHue RandomSaturation RandomGrayscale", 0.5)),
    _augmenting(each("RandomColorJitter", (0, 255), 0.2, 0.2, 0.2, 0.2)),
    _augmenting(each("RandomSharpness RandomGaussianBlur", 0.9)),
    _augmenting(each("RandomPosterization", (1, 4)) | each("Solarization", 0.3, 0.5)),
    _augmenting(each("RandomFlip") | {"RandomCrop": _cropped, "Pipeline": _pipeline}),
    _augmenting(each("RandomRotation RandomZoom", 0.3)),
    # Keras can't load a RandomShear that it has saved.
    _augmenting(each("RandomTranslation RandomShear", 0.3, 0.3), saves=False),
    _augmenting(each("RandomErasing", 1.0, (0.2, 0.5)) | each("RandomPerspective", 1.0, 0.3)),
    _augmenting(each("RandomElasticTransform")),
    _augmenting(each("MixUp CutMix")),
    _augmenting(each("RandAugment")),
    # It picks its operations in Python, once for each trace, so steps show no distribution of them.
    _augmenting(each("AugMix", num_chains=2, chain_depth=1), one_step=True),
    _augmenting(each("Mosaic"), needs="keras.layers.Mosaic"),
    _on_images("with labels", {n: _with_labels(n) for n in ("MixUp", "CutMix")}, is_random=True),
    _on_images("with boxes", {"RandomFlip": _with_boxes("RandomFlip")}, is_random=True),
]

FAMILY = Family(
    title="Preprocessing and augmentation layers",
    public=lambda: public_layers(preprocessing=True),
    cases=CASES,
)
