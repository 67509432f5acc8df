import pytest

from neurst_like import ConfigError


@pytest.mark.parametrize(
    ("name", "binding", "message"),
    [
        ("cifar10", "ImageClassificationTask.mixup = 0.9", "add up to 1.3"),
        ("cifar10", "ImageClassificationTask.shift = 0.1", "shift must be a number of pixels"),
        ("cifar10", "ImageClassificationTask.images = @ImageData", "with the brackets"),
        ("cifar10", "resnet.depth = 18", r"6n \+ 2"),
        ("fashion_mnist", "conv_net.filters = 32", "Give a list"),
        ("fashion_mnist", "ImageData.classes = 2", "label 2 is not a whole number from 0 to 1"),
        ("fashion_mnist", "ImageData.validation_fraction = 10", "from 0 to below 1"),
        ("finetune", "BACKBONE = 'Resnet50'", "Did you mean 'ResNet50'"),
        ("finetune", "FineTuneTask.layer = 'flaten'", "Did you mean 'flatten'"),
        ("finetune", "ImageData.size = 12", r"takes images of \(8, 8, 3\)"),
        ("segmentation", "SegmentationTask.ignore = 'void'", "Give a mask value"),
        ("autoencoder", "AutoencoderTask.code_size = 0", "code_size must be a positive"),
        ("bike_sharing", "TableTask.target = 'cnts'", "Did you mean 'cnt'"),
        ("translation", "TranslationTask.target_language = 'fr'", r"no file such as train\.fr"),
        ("translation", "Transformer.heads = 3", "can't share evenly"),
        ("masked_lm", "MaskedLMTask.mask_rate = 0", "nothing to learn"),
    ],
)
def test_a_bad_setting_is_refused_with_its_mend(configured, name, binding, message):
    with pytest.raises(ConfigError, match=message):
        configured(name, binding).build_model()


def test_missing_assets_are_named(configured):
    with pytest.raises(ConfigError, match=r"no assets/sentencepiece\.model"):
        configured("translation").use_assets({})
