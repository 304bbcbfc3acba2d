"""Time a step on this machine's GPUs, over Gloo and over NCCL, against `model.fit` on one of them.

The batch and its shards are the same for every number of workers, so each path must end on one
set of weights. It exits with 1 if not.
"""

import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click

import orchestrator as orch

MODELS = Path(__file__).with_name("models.py")
NAMES = "mlp", "resnet", "transformer"
WARM_UP, STEPS = 64, 320


def cards() -> list[str]:
    import tensorflow as tf

    details = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    return [gpu.get("device_name", "unknown") for gpu in details]


def fit(name: str, batch_size: int) -> float:
    """Milliseconds a step, with Keras's defaults: XLA where it can, and no determinism."""
    import keras
    import models

    model, rows = models.build({"model": name}), models.rows({"model": name})
    times: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: times.append(time.time())
    )
    epochs = -(-STEPS * batch_size // models.ROWS)
    model.fit(rows["x"], rows["y"], batch_size, epochs, verbose=0, callbacks=[clock])
    return 1000 * (times[STEPS - 1] - times[WARM_UP - 1]) / (STEPS - WARM_UP)


def apart(function, *arguments):
    """In a process that ends, and so gives the GPUs back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def submit(name: str, batch_size: int, shards: int, workers: int, path: str) -> tuple[float, str]:
    """Milliseconds a step, and the digest of the weights."""
    job = orch.Job(
        model=f"{MODELS}:build",
        hparams={"model": name},
        data={"train": f"{MODELS}:rows", "label": "y"},
        train={"batch_size": batch_size, "shards": shards, "steps": STEPS, "log_every": WARM_UP},
        checkpoint={"every": STEPS},
        cluster={"workers": workers, "gpus_per_worker": 1, "collectives": path},
    )
    with tempfile.TemporaryDirectory() as folder:
        run = orch.submit(job, folder).wait().run
        events, digest = run.events(), run.status()["weights_sha256"]
    for event in events:
        if event["event"] == "warning":
            click.echo(f"{name}, {path}: {event['message']}", err=True)
    times = {event["step"]: event["time"] for event in events if event["event"] == "step"}
    return 1000 * (times[STEPS] - times[WARM_UP]) / (STEPS - WARM_UP), digest


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--rounds", default=3, show_default=True)
@click.option("--batch-size", default=2048, show_default=True)
@click.option(
    "--path", "paths", multiple=True, default=["gloo", "nccl"], type=click.Choice(["gloo", "nccl"])
)
def main(names: tuple[str, ...], rounds: int, batch_size: int, paths: tuple[str, ...]) -> None:
    if not (gpus := apart(cards)):
        raise click.ClickException("TensorFlow finds no GPU. Run this with `uv run --extra gpu`.")
    sizes, differing = sorted({1, min(2, len(gpus)), len(gpus)}), []
    print(f"{len(gpus)} of {gpus[0]}; batches of {batch_size}\n")
    print("| model | path | workers | ms a step | against `fit` | same weights |")
    print("| --- " * 6 + "|")
    for name in names or NAMES:
        ways = [(workers, path) for path in paths for workers in sizes]
        peer, ours = [], {way: [] for way in ways}
        for _ in range(rounds):
            peer.append(apart(fit, name, batch_size))
            for way in ways:
                ours[way].append(submit(name, batch_size, len(gpus), *way))
        for (workers, path), turns in ours.items():
            times, digests = zip(*turns, strict=True)
            ratio = statistics.median(theirs / own for theirs, own in zip(peer, times, strict=True))
            is_same = {*digests} == {ours[1, path][0][1]}
            differing += [f"{name} over {path}, on {workers}"] * (not is_same)
            cells = f"{statistics.median(times):.1f} | {ratio:.2f} | {'yes' if is_same else 'NO'}"
            print(f"| {name} | {path} | {workers} | {cells} |", flush=True)
    if differing:
        raise click.ClickException(f"the weights differ: {'; '.join(differing)}.")


if __name__ == "__main__":
    main()
