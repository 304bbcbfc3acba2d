"""Write numbers of three digits by hand, and say them aloud, with a part held out."""

import csv
import subprocess
from pathlib import Path

import numpy as np
from PIL import Image

HERE = Path(__file__).parent
VOICES = {"train": ["m1", "m2", "m3", "m4", "f1", "f2", "f3"], "test": ["m5", "f4"]}

table = np.loadtxt(HERE / "digits.csv", delimiter=",", skiprows=1, dtype=int)
pictures, labels = (table[:, :64].reshape(-1, 8, 8) * 255 // 16).astype("uint8"), table[:, 64]
draws = np.random.default_rng(0)


def save(picture, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(picture).save(path)


for part, rows, count in ("train", range(1500), 4000), ("test", range(1500, len(table)), 300):
    for row in rows:
        save(
            pictures[row], HERE / f"digits/{part}/{'odd' if labels[row] % 2 else 'even'}/{row}.png"
        )

    listed = [("image", "text")]
    for number in range(count):
        chosen = draws.choice(rows, 3)
        save(np.hstack(pictures[chosen]), HERE / f"written/{part}/{number}.png")
        listed.append((f"{part}/{number}.png", "".join(map(str, labels[chosen]))))
    with open(HERE / f"written/{part}.csv", "w", newline="") as file:
        csv.writer(file).writerows(listed)

    (spoken := HERE / "spoken" / part).mkdir(parents=True, exist_ok=True)
    for number in range(count // 3):
        text = f"{draws.integers(1000):03}"
        voice = f"-ven-us+{draws.choice(VOICES[part])}", f"-s{draws.integers(170, 230)}"
        path = spoken / f"{number}.wav"
        subprocess.run(["espeak-ng", *voice, "-z", "-w", path, " ".join(text)], check=True)
        path.with_suffix(".txt").write_text(text)
