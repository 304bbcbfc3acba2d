import csv

import keras
import numpy as np
from keras import layers

CATEGORIES = {"island": ["Biscoe", "Dream", "Torgersen"], "sex": ["female", "male"]}
MEASURES = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm"]


def build():
    inputs = {name: keras.Input((1,), dtype="string", name=name) for name in CATEGORIES}
    parts = []
    for name, values in CATEGORIES.items():
        ids = layers.StringLookup(vocabulary=values)(inputs[name])
        # The lookup's own "multi_hot" has no deterministic kernel on a GPU.
        parts.append(layers.Flatten()(keras.ops.one_hot(ids, 1 + len(values))))
    inputs["measures"] = keras.Input((3,), name="measures")
    x = layers.Dense(32, "relu")(layers.Concatenate()([inputs["measures"], *parts]))
    outputs = {
        "species": layers.Dense(3, "softmax", name="species")(x),
        "mass": layers.Rescaling(800, 4200, name="mass")(layers.Dense(1)(x)),
    }
    model = keras.Model(inputs, outputs)
    model.compile(
        keras.optimizers.Adam(0.01),
        loss={"species": "sparse_categorical_crossentropy", "mass": "mae"},
        loss_weights={"species": 1, "mass": 1 / 800},
        metrics={"species": ["accuracy"]},
    )
    return model


if __name__ == "__main__":
    with open("penguins.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["body_mass_g"] != "NA"]
    np.random.default_rng(0).shuffle(rows)
    columns = {name: np.array([row[name] for row in rows], object) for name in rows[0]}
    measures = np.stack([columns[name].astype(float) for name in MEASURES], 1)
    x = {name: keras.ops.convert_to_tensor(columns[name], "string") for name in CATEGORIES}
    x["measures"] = (measures - measures.mean(0)) / measures.std(0)
    y = {
        "species": np.unique(columns["species"], return_inverse=True)[1],
        "mass": columns["body_mass_g"].astype(float),
    }
    stop = keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True)
    build().fit(x, y, validation_split=0.2, epochs=40, callbacks=[stop], verbose=2)
