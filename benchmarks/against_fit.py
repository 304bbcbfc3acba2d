"""Time a step of orch, with default settings, against one of `model.fit` on the same cores.

Each side runs in fresh processes, in turns, on the same shuffled rows with metrics on. The clock
starts after the first steps, so that start-up and tracing count for neither.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click

import orchestrator as orch

MODELS = Path(__file__).with_name("models.py")
BATCH_SIZES = {"mlp": 256, "resnet": 64, "transformer": 64}
WARM_UP, STEPS = 64, 320


def fit(name: str) -> float:
    """Milliseconds a step."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    import keras
    import models

    model, rows = models.build({"model": name}), models.rows({"model": name})
    times = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: times.append(time.time())
    )
    epochs = -(-STEPS * BATCH_SIZES[name] // models.ROWS)
    model.fit(rows["x"], rows["y"], BATCH_SIZES[name], epochs, verbose=0, callbacks=[clock])
    return 1000 * (times[STEPS - 1] - times[WARM_UP - 1]) / (STEPS - WARM_UP)


def fit_apart(name: str) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(fit, name).result()


def submit(name: str, workers: int) -> float:
    job = orch.Job(
        model=f"{MODELS}:build",
        hparams={"model": name},
        data={"train": f"{MODELS}:rows", "label": "y"},
        train={"batch_size": BATCH_SIZES[name], "steps": STEPS, "log_every": WARM_UP},
        cluster={"workers": workers},
    )
    with tempfile.TemporaryDirectory() as folder:
        events = orch.submit(job, folder).wait().run.events()
    times = {event["step"]: event["time"] for event in events if event["event"] == "step"}
    return 1000 * (times[STEPS] - times[WARM_UP]) / (STEPS - WARM_UP)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(BATCH_SIZES)))
@click.option("--rounds", default=3, show_default=True)
@click.option("--workers", "sizes", multiple=True, default=[1, 2], show_default=True)
def main(names: tuple[str, ...], rounds: int, sizes: tuple[int, ...]) -> None:
    print("| model | batch | `fit`, ms | " + " | ".join(f"{n} worker(s)" for n in sizes) + " |")
    print("| --- " * (3 + len(sizes)) + "|")
    for name in names or BATCH_SIZES:
        turns = [[fit_apart(name), *(submit(name, n) for n in sizes)] for _ in range(rounds)]
        peer, *ours = zip(*turns, strict=True)
        cells = [name, str(BATCH_SIZES[name]), f"{statistics.median(peer):.1f}"]
        for times in ours:
            ratios = sorted(theirs / own for theirs, own in zip(peer, times, strict=True))
            cells.append(f"{statistics.median(ratios):.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f})")  # noqa: RUF001
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
