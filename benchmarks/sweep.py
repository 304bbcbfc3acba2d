"""`examples/digits/sweep.yaml` against its own settings, also on rows that neither has seen."""

import random
import tempfile
import time
from pathlib import Path

import orchestrator as orch

EXAMPLE = Path(__file__).parents[1] / "examples/digits"


def main() -> None:
    header, *rows = (EXAMPLE / "digits.csv").read_text().splitlines(keepends=True)
    random.Random(0).shuffle(rows)
    with tempfile.TemporaryDirectory() as folder:
        seen, unseen = Path(folder, "seen.csv"), Path(folder, "unseen.csv")
        seen.write_text("".join([header, *rows[400:]]))
        unseen.write_text("".join([header, *rows[:400]]))
        job, losses = orch.Job.from_yaml(EXAMPLE / "sweep.yaml", {"data.train": str(seen)}), []
        for start in orch.submit, orch.sweep:
            began, run = time.monotonic(), start(job, Path(folder, start.__name__))
            own, seconds = run.wait().metrics["eval"], time.monotonic() - began
            fresh = run.evaluate(unseen)["metrics"]
            print(f"{start.__name__}, {seconds:.0f} s: its own rows {own}; unseen rows {fresh}")
            losses.append(own["loss"])
        print("best:", run.status()["best"]["params"])
    if losses[1] >= losses[0]:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
