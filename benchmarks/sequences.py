"""Train `transformer_tiny` on a string task, and `examples/pronounce`; and score their decoding."""

import tempfile
import time
from pathlib import Path

import orchestrator as orch

EXAMPLE = Path(__file__).parents[1] / "examples/pronounce"


def measure(job: orch.Job) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        start = time.monotonic()
        (run := orch.submit(job, folder)).wait()
        print(f"{job.spec.name}: trained in {time.monotonic() - start:.0f} s")
        scores = {}
        for problem in job.spec.problems:
            start = time.monotonic()
            scores[problem.name] = found = run.decode(problem=problem.name)["metrics"]
            seconds = time.monotonic() - start
            print(
                f"  {problem.name}: {found['examples']:,} examples in {seconds:.0f} s;"
                f" errors: {found['token_error_rate']:.2%} of tokens,"
                f" {found['sequence_error_rate']:.2%} of outputs; BLEU {found['bleu']:.1f}"
            )
        return scores


def main() -> None:
    tiny = orch.Job(
        name="tiny", model="transformer", problems=["reverse_letters"], train={"steps": 2000}
    )
    learned = measure(tiny)["reverse_letters"]["sequence_error_rate"] < 0.05
    if measure(orch.Job.from_yaml(EXAMPLE))["g2p"]["token_error_rate"] >= 0.15 or not learned:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
