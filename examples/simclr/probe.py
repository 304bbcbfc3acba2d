"""The test accuracy of a linear classifier on the frozen encoder: `python probe.py RUN`."""

import sys

import keras
from model import labelled


def accuracy(encoder):
    (images, labels), (test_images, test_labels) = labelled("train"), labelled("t10k")
    features, test_features = (encoder.predict(x, 1000, verbose=0) for x in (images, test_images))
    mean, deviation = features.mean(0), features.std(0) + 1e-6
    features, test_features = (features - mean) / deviation, (test_features - mean) / deviation
    keras.utils.set_random_seed(0)
    probe = keras.Sequential([keras.layers.Dense(10, "softmax")])
    rate = keras.optimizers.schedules.CosineDecay(0.02, 20 * len(labels) // 500)
    probe.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["acc"])
    probe.fit(features, labels, 500, epochs=20, verbose=0)
    return probe.evaluate(test_features, test_labels, 1000, verbose=0)[1]


if __name__ == "__main__":
    model = keras.saving.load_model(f"{sys.argv[1]}/model.keras", compile=False)
    print(f"linear-probe accuracy: {accuracy(model.encoder):.2%}")
