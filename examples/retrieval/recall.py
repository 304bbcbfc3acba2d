"""How many held-out movies are among a user's top K: `python recall.py RUN`."""

import sys

import keras
import numpy as np
from model import test_rows, train_rows

KS = 10, 100


def recall(scores, train, test):
    """`scores` has a row for each user. A movie that the user has rated before is no candidate."""
    scores = scores.astype(float)
    scores[train["user"], train["movie"]] = -np.inf
    ranks = np.argsort(np.argsort(-scores, kind="stable"), kind="stable")
    return [np.mean(ranks[test["user"], test["movie"]] < k) for k in KS]


def vectors(model, name):
    table = model.get_layer(f"{name}s").embeddings.numpy()
    return model.get_layer(f"{name}_vector")(table).numpy()


def main(run):
    model = keras.saving.load_model(f"{run}/model.keras", compile=False)
    learned = vectors(model, "user") @ vectors(model, "movie").T
    train, test = train_rows(), test_rows()
    counts = np.bincount(train["movie"], minlength=learned.shape[1])
    for name, scores in ("two towers", learned), ("popularity", np.tile(counts, (len(learned), 1))):
        found = zip(KS, recall(scores, train, test), strict=True)
        print(f"{name}: " + ", ".join(f"recall@{k} {value:.1%}" for k, value in found))


if __name__ == "__main__":
    main(sys.argv[1])
