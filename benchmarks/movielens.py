"""Train `examples/movielens` in both modes, against predicting from users' and movies' means."""

import runpy
import tempfile
from pathlib import Path

import numpy as np

import orchestrator as orch

EXAMPLE = Path(__file__).parents[1] / "examples/movielens"


def baseline(damping: float) -> float:
    """The mean, a movie's offset from it, and a user's from both. Damping pulls those towards 0."""
    example = runpy.run_path(str(EXAMPLE / "model.py"))
    train, test = example["train_rows"](), example["test_rows"]()
    left = train["rating"] - train["rating"].mean()
    missed = test["rating"] - train["rating"].mean()
    for name in "movie", "user":
        sums, counts = (np.bincount(train[name], each, 200_000) for each in (left, None))
        offsets = sums / np.maximum(counts + damping, 1)
        left, missed = left - offsets[train[name]], missed - offsets[test[name]]
    return float(np.sqrt(np.mean(missed**2)))


def main() -> None:
    plain, best = baseline(0), min(map(baseline, [1, 2, 3, 5, 10]))
    print(f"held-out RMSE of the means: {plain:.4f}; with the best damping: {best:.4f}")
    for mode in "sync", "async":
        with tempfile.TemporaryDirectory() as folder:
            result = orch.submit(orch.Job.from_yaml(EXAMPLE, {"ps.mode": mode}), folder).wait()
        print(f"{mode}: {(ours := result.metrics['eval']['root_mean_squared_error']):.4f}")
        if ours >= best:
            raise SystemExit(1)


if __name__ == "__main__":
    main()
