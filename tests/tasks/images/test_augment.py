import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like.tasks.images import augment

PLACES = np.tile(np.arange(9 * 11).reshape(1, 9, 11), (400, 1, 1))


def seed(number=0):
    return keras.random.SeedGenerator(number)


def test_shifts_reach_every_offset_and_no_further():
    (moved,) = augment.moved([tf.constant(PLACES)], 2, False, seed())
    offsets = {divmod(int(centre), 11) for centre in moved[:, 4, 5].numpy()}
    assert offsets == {(4 + down, 5 + across) for down in range(-2, 3) for across in range(-2, 3)}


def test_half_are_mirrored_left_to_right():
    moved = augment.moved([tf.constant(PLACES)], 0, True, seed())[0].numpy()
    same, mirrored = ((moved == x).all((1, 2)) for x in (PLACES, PLACES[:, :, ::-1]))
    assert (same ^ mirrored).all()
    assert 0.4 < mirrored.mean() < 0.6


def test_a_mask_moves_with_its_image_and_only_the_seed_decides_how():
    arrays = [tf.constant(PLACES[..., None], tf.uint8), tf.constant(PLACES)]
    images, masks = augment.moved(arrays, 3, True, seed())
    np.testing.assert_array_equal(images[..., 0], masks)
    np.testing.assert_array_equal(augment.moved(arrays, 3, True, seed())[1], masks)
    assert not np.array_equal(augment.moved(arrays, 3, True, seed(1))[1], masks)


def test_an_images_draws_do_not_follow_the_number_of_images_after_it():
    def changed(count):
        (images,) = augment.moved(
            [tf.constant(PLACES[:count, ..., None], "float32")], 2, True, seed()
        )
        return augment.mixed(images, tf.ones((count, 2)), 0.4, 0.4, seed())[0]

    np.testing.assert_array_equal(changed(20)[:19], changed(30)[:19])


@pytest.mark.parametrize(("mixup", "cutmix"), [(0.5, 0.0), (0.0, 0.5), (0.3, 0.2)])
def test_a_target_is_mixed_as_much_as_its_pixels(mixup, cutmix):
    labels = np.arange(1000) % 2
    images = tf.constant(np.tile(labels[:, None, None, None], (1, 16, 12, 3)), tf.float32)
    images, targets = augment.mixed(images, tf.one_hot(labels, 2), mixup, cutmix, seed())
    np.testing.assert_allclose(np.mean(images, (1, 2, 3)), targets[:, 1], atol=1e-5)
    np.testing.assert_allclose(np.sum(targets, 1), 1, atol=1e-6)
    blended = (images.numpy() % 1 != 0).any((1, 2, 3))
    pasted = np.ptp(images.numpy(), (1, 2, 3)) == 1
    assert (blended.mean(), pasted.mean()) == pytest.approx((mixup, cutmix), abs=0.06)
