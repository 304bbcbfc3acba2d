"""A worker's peak memory and its step time, with `train.recompute` off and on."""

import tempfile

import numpy as np

import orchestrator as orch


def build(hparams):
    import keras
    from keras import layers

    images = keras.Input((64, 64, 3))
    x = layers.Conv2D(16, 3, padding="same")(images)
    for _ in range(hparams["blocks"]):
        y = x
        for _ in range(2):
            y = layers.Conv2D(16, 3, padding="same")(layers.ReLU()(layers.BatchNormalization()(y)))
        x = x + y
    model = keras.Model(images, layers.Dense(1)(layers.GlobalAveragePooling2D()(x)))
    model.compile("adam", "mse")
    return model


def measure(blocks: int, recompute: bool) -> tuple[float, float]:
    x = np.random.default_rng(0).random((64, 64, 64, 3), np.float32)
    train = {"batch_size": 64, "steps": 8, "shards": 2, "recompute": recompute}
    data = {"train": {"x": x, "y": x.mean((1, 2, 3))}, "label": "y"}
    job = orch.Job(model=build, hparams={"blocks": blocks}, data=data, train=train)
    with tempfile.TemporaryDirectory() as folder:
        (run := orch.submit(job, folder)).wait()
        return run.status()["peak_memory"] / 1e6, sum(run.status()["step_time"].values())


def main() -> None:
    print(f"with no blocks: {measure(0, False)[0]:,.0f} MB", flush=True)
    for _ in range(2):  # the two take turns, for the machine's speed drifts
        (memory, seconds), (less, more) = (measure(24, recompute) for recompute in (False, True))
        print(
            f"kept: {memory:,.0f} MB, {seconds:.2f} s a step; recomputed: {less:,.0f} MB "
            f"({less / memory:.2f}x), {more:.2f} s ({more / seconds:.2f}x)",
            flush=True,
        )


if __name__ == "__main__":
    main()
