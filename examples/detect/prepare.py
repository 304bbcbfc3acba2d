"""Scatter handwritten digits over scenes, and describe them in COCO's format."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

HERE = Path(__file__).parent
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
SIDE = 32

table = np.loadtxt(HERE / "digits.csv", delimiter=",", skiprows=1, dtype=int)
draws = np.random.default_rng(0)
(HERE / "annotations").mkdir(exist_ok=True)
for part, digits, count in ("train", table[:1500], 4000), ("val", table[1500:], 500):
    (HERE / part).mkdir(exist_ok=True)
    images, annotations = [], []
    for scene in range(count):
        pixels = np.zeros((SIDE, SIDE), "uint8")
        for quarter in draws.permutation(4)[: draws.integers(4)]:
            digit = digits[draws.integers(len(digits))]
            top, left = (np.array(divmod(quarter, 2)) * 16 + draws.integers(9, size=2)).tolist()
            pixels[top : top + 8, left : left + 8] = digit[:64].reshape(8, 8) * 255 // 16
            found = {"category_id": 1 + int(digit[64]), "bbox": [left, top, 8, 8], "iscrowd": 0}
            annotations.append({"id": len(annotations), "image_id": scene, "area": 64} | found)
        Image.fromarray(pixels).save(HERE / part / f"{scene}.png")
        images.append({"id": scene, "file_name": f"{scene}.png", "width": SIDE, "height": SIDE})
    categories = [{"id": 1 + digit, "name": name} for digit, name in enumerate(NAMES)]
    whole = {"images": images, "annotations": annotations, "categories": categories}
    (HERE / f"annotations/instances_{part}.json").write_text(json.dumps(whole))
