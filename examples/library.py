"""The library without gin: the same script, and the same result, on every backend.

python -m neurst_like run --backend=mirrored --replicas=2 examples/library.py
"""

import argparse

import keras
import numpy as np

import neurst_like

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--save", help="a .keras file for the trained model")
args = parser.parse_args()

backend = neurst_like.get_backend()  # The one that `run` was given, or else a single replica.

# Which quadrant is a point in? Every rank holds all the points.
points = np.random.default_rng(0).normal(size=(500, 2)).astype("float32")
quadrants = (points > 0) @ [1, 2]

keras.utils.set_random_seed(0)
with backend.scope():
    network = keras.Sequential(
        [keras.Input([2]), keras.layers.Dense(16, "tanh"), keras.layers.Dense(4, "softmax")]
    )

# Each batch of 64 is cut into four micro-batches, which the replicas share out.
model = neurst_like.GradAccumModel(network, update_cycle=4)
model.compile(
    keras.optimizers.SGD(0.2, momentum=0.9), "sparse_categorical_crossentropy", metrics=["accuracy"]
)
model.fit(
    points,
    quadrants,
    batch_size=64,
    epochs=args.epochs,
    validation_split=0.2,
    callbacks=[keras.callbacks.EarlyStopping("val_accuracy", patience=3)],
    verbose=2,
)
scores = model.evaluate(points, quadrants, return_dict=True, verbose=0)

if backend.is_chief:
    print(f"Accuracy on all points: {scores['accuracy']:.3f}")
    print("Quadrant of (1, -1):", model.predict(np.array([[1.0, -1.0]]), verbose=0).argmax())
    if args.save:
        model.save(args.save)
