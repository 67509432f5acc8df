import json

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like import ConfigError, Trainer
from neurst_like.config import files, load
from neurst_like.tasks.images.base import ImageData
from neurst_like.tasks.images.classification import ImageClassificationTask
from neurst_like.tasks.images.confusion import confusion_metrics
from support.task_data import small_run


def test_evaluation_sees_images_unchanged(configured):
    task = configured("cifar10")
    images, labels = task.data("train").read(np.arange(8))
    x, y, _ = task.prepare((images, labels), keras.random.SeedGenerator(0), training=False)
    np.testing.assert_array_equal(x, images)
    np.testing.assert_array_equal(y, np.eye(6)[labels])
    assert [metric.name for metric in task.metrics()] == ["accuracy", "top_5_accuracy"]


def test_validation_is_held_out_only_where_the_data_has_none(configured):
    def names(task):
        return [set(task.data(split).names) for split in ("train", "validation", "test")]

    train, validation, test = names(configured("cifar10"))
    assert (len(train), len(validation), len(test), len(train | validation)) == (29, 7, 6, 36)
    assert names(configured("cifar10", "Trainer.seed = 5"))[1] == validation
    assert [len(split) for split in names(configured("segmentation"))] == [16, 4, 4]


def test_ignored_pixels_count_in_neither_the_loss_nor_the_metrics(configured):
    task = configured("segmentation")
    masks = np.array([[[0, 0, 0, 1, 11, 11]]], np.int32)
    _, y, weight = task.prepare((np.zeros((1, 1, 6, 3), np.uint8), masks), None, training=False)
    losses = []
    for guesses in ([0, 0, 1, 1, 0, 0], [0, 0, 1, 1, 2, 1]):
        logits, metrics = tf.one_hot([[guesses]], 3), task.metrics()
        task.update_metrics(metrics, y, logits, weight)
        assert {metric.name: float(metric.result()) for metric in metrics} == pytest.approx(
            {"accuracy": 3 / 4, "mean_iou": (2 / 3 + 1 / 2) / 2, "f1": (4 / 5 + 2 / 3) / 2}
        )
        losses.append([float(part) for part in task.loss(y, logits, weight)])
    assert losses[0] == losses[1]
    assert losses[0][1] == 4


def test_the_segmentation_config_ignores_no_class(tmp_path):
    data = small_run("segmentation", tmp_path)[0]
    load.load(files.read(["configs/segmentation.gin"], [data]))
    task = load.build("neurst_like.Trainer").task
    gin.clear_config()
    _, y, weight = task.prepare(task.data("train").read(np.arange(4)), None, training=False)
    assert (len(task.classes), np.max(y), np.min(weight)) == (12, 11, 1)


def test_masks_of_one_class_are_refused(configured):
    task = configured("segmentation")
    task.use_assets({"images.json": b'{"shape": [6, 10, 3], "classes": ["0"]}'})
    with pytest.raises(ConfigError, match=r"one class.* SegmentationTask\.ignore, which is 11"):
        task.build_model()


def test_more_pixels_of_a_class_than_float32_can_count_are_scored():
    labels = tf.zeros(17_000_000, tf.int32)
    guesses = tf.pad(labels[100_000:], [(0, 100_000)], constant_values=1)
    accuracy = confusion_metrics(2)[0]
    accuracy.update_state(labels, guesses, tf.ones_like(labels, tf.float32))
    assert float(accuracy.result()) == pytest.approx(169 / 170)


@pytest.mark.parametrize("recorded", [True, False], ids=["new run", "run without a pixel range"])
def test_arrays_are_scaled_as_the_training_set_was(tmp_path, recorded):
    images, labels = np.float32([-1, 0.2, 1]).repeat(4).reshape(3, 2, 2), np.arange(3)
    splits = {"x_train": images, "y_train": labels, "x_test": images[1:2], "y_test": [1]}
    np.savez(data := tmp_path / "data.npz", **splits)
    np.savez(new := tmp_path / "new.npz", images=images[1:2])
    facts = json.loads(ImageClassificationTask(ImageData(data)).assets()["images.json"])
    assert (facts.get if recorded else facts.pop)("pixel_range") == [-1, 1]

    def reopened(**options):
        task = ImageClassificationTask(ImageData(data, **options))
        task.use_assets({"images.json": json.dumps(facts).encode()})
        return task

    def shade(source):
        return source.read(np.arange(1))[0].mean()

    assert shade(reopened().data("test")) == shade(reopened().inputs(str(new))) == 153
    data.unlink()
    assert shade(reopened(pixel_range=(0, 1)).inputs(str(new))) == 51
    if recorded:
        assert shade(reopened().inputs(str(new))) == 153
    else:
        with pytest.raises(ConfigError, match=r"Set ImageData\.pixel_range"):
            reopened().inputs(str(new))


def test_fine_tuning_from_a_run_folder_trains_only_the_new_head(configured, tmp_path):
    configured("finetune")
    (tmp_path / "run").mkdir()
    saved = (tmp_path / "backbone.keras").rename(tmp_path / "run" / "model.keras")
    task = configured("finetune", f"BACKBONE = '{saved.parent}'")
    model = Trainer(task, global_batch_size=4, train_steps=2, jit_compile=False).train().model
    kept = keras.saving.load_model(saved).get_weights()[:-2]
    for before, after in zip(kept, model.get_layer("backbone").get_weights(), strict=True):
        np.testing.assert_array_equal(before, after)
    assert [weight.path for weight in model.trainable_weights] == ["head/kernel", "head/bias"]
    assert np.any(model.get_layer("head").bias)


def test_a_keras_application_gets_pixels_on_its_own_scale(configured):
    bindings = "BACKBONE = 'MobileNet'", "FineTuneTask.weights = None", "ImageData.size = 32"
    model = configured("finetune", *bindings).build_model()
    before_backbone = keras.Model(model.input, model.operations[-4].output)
    white = np.full((1, 32, 32, 3), 255, np.float32)
    np.testing.assert_allclose(before_backbone(white), 1)
    assert model.output.shape == (None, 6)


def test_a_test_class_that_training_lacked_is_refused(configured, tmp_path):
    task = configured("cifar10")
    (tmp_path / "cifar10/test/class_1").rename(tmp_path / "cifar10/test/zebra")
    with pytest.raises(ConfigError, match="'zebra' is not one of the 6 classes"):
        task.data("test")


def test_a_backbone_that_is_cut_off_is_refused(configured, tmp_path):
    task = configured("finetune")
    path = tmp_path / "backbone.keras"
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ConfigError, match=r"backbone\.keras is cut off"):
        task.build_model()
