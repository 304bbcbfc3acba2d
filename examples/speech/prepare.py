"""Have eSpeak NG read call signs aloud, and save them as TIMIT is laid out: SPEAKER/NAME.WAV."""

import random
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
WORDS = """
alpha bravo charlie delta echo foxtrot golf hotel india juliet kilo lima mike november oscar papa
quebec romeo sierra tango uniform victor whiskey xray yankee zulu
zero one two three four five six seven eight nine
"""
SPEAKERS = {  # the held-out utterances are in voices that training never hears
    "train": ["m1", "m2", "m3", "m4", "m5", "m6", "f1", "f2", "f3", "f4"],
    "test": ["m7", "f5"],
}

draws = random.Random(0)
for part, speakers in SPEAKERS.items():
    for speaker in speakers:
        (folder := HERE / part / speaker).mkdir(parents=True, exist_ok=True)
        for number in range(150):
            text = " ".join(draws.choices(WORDS.split(), k=draws.randint(2, 4)))
            voice = f"-v{draws.choice(['en-us', 'en-gb'])}+{speaker}"
            manner = f"-s{draws.randint(150, 210)}", f"-p{draws.randint(30, 70)}"
            path = folder / f"{number:03}.WAV"
            subprocess.run(["espeak-ng", voice, *manner, "-z", "-w", path, text], check=True)
            path.with_suffix(".TXT").write_text(text + "\n")
