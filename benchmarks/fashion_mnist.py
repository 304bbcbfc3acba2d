"""Train `examples/fashion_mnist`, and have plain Keras score the `model.keras` that it leaves."""

import runpy
import tempfile
import time
from pathlib import Path

import orchestrator as orch

EXAMPLE = Path(__file__).parents[1] / "examples/fashion_mnist"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        start = time.monotonic()
        ours = orch.submit(orch.Job.from_yaml(EXAMPLE), folder).wait().metrics["eval"]["accuracy"]
        seconds = time.monotonic() - start
        import keras

        model = keras.saving.load_model(f"{folder}/model.keras")
    rows = runpy.run_path(str(EXAMPLE / "model.py"))["test_rows"]()
    _, theirs = model.evaluate(rows["image"][..., None], rows["label"], verbose=0)
    print(f"test accuracy: {ours:.2%} by orch, {theirs:.2%} by Keras; {seconds:.0f} s in all")
    if ours < 0.9 or abs(ours - theirs) > 1e-6:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
