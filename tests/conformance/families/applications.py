"""Each family in `keras.applications`: its smallest member, up to the end of an early block."""

import copy
import functools
import inspect

import keras
import numpy as np
from conformance.case import Case, Family, floats, integers
from keras import applications, layers

# By the family's module: a member, its smallest input, the last layer kept, and its arguments.
_FAMILIES = {
    "convnext": ("ConvNeXtTiny", 32, "convnext_tiny_downsampling_block_0", {}),
    "densenet": ("DenseNet121", 32, "conv2_block2_concat", {}),
    "efficientnet": ("EfficientNetB0", 32, "block2b_add", {}),
    "efficientnet_v2": ("EfficientNetV2B0", 32, "block2b_add", {}),
    "inception_resnet_v2": ("InceptionResNetV2", 75, "block35_1_ac", {}),
    "inception_v3": ("InceptionV3", 75, "mixed0", {}),
    "mobilenet": ("MobileNet", 32, "conv_pw_2_relu", {"alpha": 0.25}),
    "mobilenet_v2": ("MobileNetV2", 32, "block_2_add", {"alpha": 0.35}),
    "mobilenet_v3": ("MobileNetV3Small", 32, "expanded_conv_2_add", {}),
    "nasnet": ("NASNetMobile", 32, "reduction_add_2_stem_1", {}),
    "resnet": ("ResNet50", 32, "conv2_block2_out", {}),
    "resnet_v2": ("ResNet50V2", 32, "conv2_block2_out", {}),
    "vgg16": ("VGG16", 32, "block2_pool", {}),
    "vgg19": ("VGG19", 32, "block2_pool", {}),
    "xception": ("Xception", 71, "block3_sepconv1_bn", {}),
}


@functools.cache
def _config(family):
    """The whole model takes seconds to build, so that is done once."""
    name, size, last, arguments = _FAMILIES[family]
    make = getattr(applications, name)
    whole = make(include_top=False, weights=None, input_shape=(size, size, 3), **arguments)
    pooled = layers.GlobalAveragePooling2D()(whole.get_layer(last).output)
    return keras.saving.serialize_keras_object(keras.Model(whole.input, layers.Dense(2)(pooled)))


def _model(family):
    config = copy.deepcopy(_config(family))  # Loading takes it apart.
    keras.utils.set_random_seed(1)
    model = keras.saving.deserialize_keras_object(config)
    for layer in model.layers:
        if isinstance(layer, layers.Dropout):  # The draws are not Keras's.
            layer.rate = 0.0
    return model


def _case(family):
    size = _FAMILIES[family][1]
    return Case(
        family,
        also_covers=["resnet50"] * (family == "resnet"),
        model=functools.partial(_model, family),
        data=lambda: (integers(256, size, size, 3).astype(np.float32) / 64, floats(2)),
        one_step=True,
        optimized=False,
        tolerance=2e-4,
    )


def _public():
    modules = inspect.getmembers(applications, inspect.ismodule)
    return {name: module for name, module in modules if name != "imagenet_utils"}


FAMILY = Family(title="`keras.applications`", public=_public, cases=list(map(_case, _FAMILIES)))
