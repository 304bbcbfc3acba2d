import keras
import numpy as np
from keras import layers

GRID = 2  # cells down and across. Each finds the object whose centre it has.


def build():
    image = keras.Input((32, 32, 1), name="image")
    x = layers.Rescaling(1 / 255)(image)
    for filters in 16, 32, 64, 64:
        x = layers.Conv2D(filters, 3, padding="same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(layers.MaxPool2D()(x)))
    outputs = {"kind": layers.Dense(11, activation="softmax")(x), "box": layers.Dense(4)(x)}
    model = keras.Model(image, outputs)
    model.compile(
        keras.optimizers.Adam(3e-3),
        {"kind": "sparse_categorical_crossentropy", "box": "mae"},
        weighted_metrics={"kind": ["accuracy"]},
    )
    return model


def to_grid(batch, rng, training):
    """Give each cell its object's category (0 for none), and its box, in cells from the corner."""
    cells = len(batch["image"]), GRID, GRID
    kind, box = np.zeros(cells, "int32"), np.zeros((*cells, 4), "float32")
    rows, places = np.nonzero(batch["boxes_mask"] & (batch["crowds"] == 0))
    corners = batch["boxes"][rows, places] * GRID
    across, down = ((corners[:, :2] + corners[:, 2:]) // 2).astype(int).T
    kind[rows, down, across] = batch["category_ids"][rows, places]
    box[rows, down, across] = corners - np.stack([across, down, across, down], 1)
    weights = {"every_cell": np.ones(cells, "float32"), "has_object": np.float32(kind > 0)}
    return {"image": batch["image"], "kind": kind, "box": box, **weights}
