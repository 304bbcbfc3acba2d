"""Save Fashion-MNIST as two LMDB databases of PNG files and class names."""

import gzip
import io
from pathlib import Path

import lmdb
import numpy as np
from PIL import Image

DEBIAN = Path("/usr/share/datasets/fashion-mnist")  # apt install dataset-fashion-mnist
CLASSES = [
    "top",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "boot",
]


def read(part):
    if not DEBIAN.is_dir():
        import keras

        return keras.datasets.fashion_mnist.load_data()[part == "t10k"]  # downloads them

    def array(name, header):
        packed = (DEBIAN / f"{part}-{name}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(packed), np.uint8, offset=header)

    return array("images-idx3", 16).reshape(-1, 28, 28), array("labels-idx1", 8)


for part, name in ("train", "train_lmdb"), ("t10k", "test_lmdb"):
    images, labels = read(part)
    path = str(Path(__file__).parent / name)
    with lmdb.open(path, map_size=1 << 30) as database, database.begin(write=True) as records:
        for number, (image, label) in enumerate(zip(images, labels, strict=True), 1):
            Image.fromarray(image).save(file := io.BytesIO(), "PNG")
            records.put(b"image-%09d" % number, file.getvalue())
            records.put(b"label-%09d" % number, CLASSES[label].encode())
        records.put(b"num-samples", b"%d" % len(images))
