"""Train the start of some examples on 1 worker, and on 2 with a kill; and compare the weights.

Name examples to try only those. They need eSpeak NG, Fashion-MNIST and the extra `pronounce`.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import orchestrator as orch

EXAMPLES = Path(__file__).parents[1] / "examples"
TRIALS = {  # each example's steps, and the role of the process to kill
    "autoencoder": (150, "worker"),
    "detect": (400, "worker"),
    "experts": (150, "ps"),
    "hmm": (60, "worker"),
    "multimodal": (300, "worker"),
    "shufflenet": (60, "worker"),
    "sparse": (500, "ps"),
    "speech": (120, "worker"),
}


def weights(folder: Path, workers: int, steps: int, victim: str | None) -> str:
    settings = {"cluster.workers": workers, "train.epochs": None, "train.steps": steps}
    job = orch.Job.from_yaml(folder, settings | {"train.log_every": 5, "eval.max_rows": 200})
    run = orch.submit(job, folder / f"on-{workers}")
    while victim and (status := run.status())["state"] not in ("failed", "succeeded"):
        if status["step"] >= steps // 6:
            os.kill(next(a["pid"] for a in status["actors"] if a["role"] == victim), signal.SIGKILL)
            break
        time.sleep(0.02)
    result = run.wait()
    if run.status()["recoveries"] != bool(victim):
        raise SystemExit(f"{folder.name} did not recover from exactly the faults that it was given")
    return result.weights_sha256


def main() -> None:
    differ = []
    for name in sys.argv[1:] or TRIALS:
        steps, victim = TRIALS[name]
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(shutil.copytree(EXAMPLES / name, Path(scratch, name)))
            if (prepare := folder / "prepare.py").exists():
                subprocess.run([sys.executable, prepare], check=True)
            is_same = weights(folder, 1, steps, None) == weights(folder, 2, steps, victim)
        print(
            f"{name}, with a {victim} killed: {'the same' if is_same else 'OTHER'} weights",
            flush=True,
        )
        differ += [name] * (not is_same)
    raise SystemExit(len(differ))


if __name__ == "__main__":
    main()
