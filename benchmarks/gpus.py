"""Time a step on this machine's GPUs, over Gloo and over NCCL, against `model.fit` on one of them.

The batch and its shards are the same for every number of workers, so each path must end on one
set of weights. It exits with 1 if not.
"""

import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import click
from summary import ratios_of, spread

import orchestrator as orch

MODELS = Path(__file__).with_name("models.py")
WARM_UP, STEPS = 64, 320


@dataclass(frozen=True)
class Case:
    model: str  # in `models.py`; or none, for PPO on CartPole, which has no peer here
    shards_per_gpu: int = 1
    precision: str = "float32"
    has_servers: bool = False

    @property
    def takes_nccl(self) -> bool:
        return bool(self.model) and not self.has_servers


CASES = {
    **{name: Case(name) for name in ("mlp", "resnet", "transformer", "lstm")},
    "100m": Case("huge"),
    "100m-shards": Case("huge", shards_per_gpu=4),
    "mixed": Case("resnet", precision="mixed_float16"),
    "ps": Case("transformer", has_servers=True),
    "rl": Case(""),
}


def cards() -> list[str]:
    import tensorflow as tf

    details = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    return [gpu.get("device_name", "unknown") for gpu in details]


def fit(case: Case, batch_size: int) -> float:
    """Milliseconds a step, with Keras's defaults: XLA where it can, and no determinism."""
    import keras
    import models

    keras.config.set_dtype_policy(case.precision)
    model, rows = models.build({"model": case.model}), models.rows({"model": case.model})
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


def job_of(case: Case, batch_size: int, gpus: int, workers: int, path: str) -> orch.Job:
    cluster = {"workers": workers, "gpus_per_worker": 1, "collectives": path}
    train = {"shards": case.shards_per_gpu * gpus, "log_every": WARM_UP if case.model else 1}
    if not case.model:
        rl = {"algorithm": "ppo", "env": "CartPole-v1", "steps": 100 * STEPS}
        return orch.Job(rl=rl, train=train, cluster=cluster)
    return orch.Job(
        model=f"{MODELS}:build",
        hparams={"model": case.model},
        data={"train": f"{MODELS}:rows", "label": "y"},
        train=train | {"batch_size": batch_size, "steps": STEPS, "precision": case.precision},
        checkpoint={"every": STEPS},
        cluster=cluster,
        ps={"shards": 2} if case.has_servers else None,
    )


def submit(name: str, job: orch.Job) -> tuple[float, str]:
    """Milliseconds a step, from the first one that is logged; and the digest of the weights."""
    with tempfile.TemporaryDirectory() as folder:
        run = orch.submit(job, folder).wait().run
        events, digest = run.events(), run.status()["weights_sha256"]
    for event in events:
        if event["event"] == "warning":
            click.echo(f"{name}: {event['message']}", err=True)
    first, *_, last = (event for event in events if event["event"] == "step")
    return 1000 * (last["time"] - first["time"]) / (last["step"] - first["step"]), digest


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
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
    print("| case | path | workers | ms a step | against `fit` | same weights |")
    print("| --- " * 6 + "|")
    for name in names or CASES:
        case = CASES[name]
        its_paths = [path for path in paths if path == "gloo" or case.takes_nccl]
        ways = [(workers, path) for path in its_paths for workers in sizes]
        peer, ours = [], {way: [] for way in ways}
        for _ in range(rounds):
            if case.model:
                peer.append(apart(fit, case, batch_size))
            for way in ways:
                ours[way].append(submit(name, job_of(case, batch_size, len(gpus), *way)))
        for (workers, path), turns in ours.items():
            times, digests = zip(*turns, strict=True)
            ratio = spread(ratios_of(peer, list(times))) if peer else ""
            is_same = {*digests} == {ours[1, path][0][1]}
            differing += [f"{name} over {path}, on {workers}"] * (not is_same)
            cells = f"{statistics.median(times):.1f} | {ratio} | {'yes' if is_same else 'NO'}"
            print(f"| {name} | {path} | {workers} | {cells} |", flush=True)
    if differing:
        raise click.ClickException(f"the weights differ: {'; '.join(differing)}.")


if __name__ == "__main__":
    main()
