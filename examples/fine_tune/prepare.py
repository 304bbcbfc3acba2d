"""Make what a fine-tune starts from: a folder of images, and a model trained on other classes."""

from pathlib import Path

import keras
import numpy as np
from PIL import Image
from script import SIZE, base

HERE = Path(__file__).parent
NAMES = {5: "five", 6: "six", 7: "seven", 8: "eight", 9: "nine"}

rows = np.loadtxt(HERE / "digits.csv", np.uint8, delimiter=",", skiprows=1)
pixels, labels = (rows[:, :64].reshape(-1, 8, 8) * (255 / 16)).astype(np.uint8), rows[:, 64]
for number in np.flatnonzero(labels >= 5):
    (folder := HERE / "images" / NAMES[labels[number]]).mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels[number]).save(folder / f"{number}.png")

keras.utils.set_random_seed(0)
model = keras.Sequential([base(), keras.layers.Dense(5, "softmax", name="low_digits")])
model.compile("adam", "sparse_categorical_crossentropy")
images = keras.ops.image.resize(pixels[labels < 5, ..., None].astype("float32"), (SIZE, SIZE))
model.fit(images, labels[labels < 5], epochs=8, verbose=0)
model.save(HERE / "base.keras")
