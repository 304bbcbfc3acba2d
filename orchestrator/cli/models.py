"""Commands that use a run's checkpoints."""

from __future__ import annotations

from typing import Any

import click

from orchestrator.api.run import Run
from orchestrator.cli.output import json_option, say, show, show_json
from orchestrator.cli.runs import run_argument
from orchestrator.runs.events import by_problem, format_metrics
from orchestrator.text import short

checkpoint_option = click.option(
    "--checkpoint",
    metavar="best|latest|STEP",
    help="The checkpoint to use. [default: latest, or best if the job sets restore_best]",
)


@click.command("eval")
@run_argument
@click.option("--data", metavar="FILE", help="Rows to score, in place of the job's own.")
@click.option(
    "--problem", metavar="NAME", help="The problem that --data is for. [default: the first]"
)
@checkpoint_option
@click.option("--workers", type=click.IntRange(1), default=1, show_default=True)
@click.option(
    "--episodes",
    type=click.IntRange(1, 100_000),
    help="Episodes to run, in an RL job. [default: the job's]",
)
@click.option(
    "--simulators",
    type=click.IntRange(1, 4096),
    help="Simulators to use, in an RL job. [default: the job's]",
)
@click.option("--gif", metavar="FILE", help="Save the first episode of an RL job as a GIF.")
@json_option
def evaluate(run: Run, data: str | None, as_json: bool, **options: Any) -> None:
    """Score a checkpoint."""
    score = run.evaluate(data, **options)
    if as_json:
        show_json(score)
    else:
        metrics = score["metrics"]
        rows = "" if "env_steps" in metrics else f"  ({score['rows']:,} rows)"
        show(f"step {score['step']}  {format_metrics(metrics)}{rows}{by_problem(metrics)}")


@click.command()
@run_argument
@click.argument("data", metavar="INPUT")
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="FILE",
    help="Its extension sets the format. With no extension, it is a folder for images.",
)
@click.option(
    "--keep", multiple=True, metavar="COLUMN", help="A column to copy from INPUT. Repeatable."
)
@checkpoint_option
@click.option("--workers", type=click.IntRange(1), help="[default: the job's]")
@json_option
def predict(run: Run, data: str, output: str, as_json: bool, **options: Any) -> None:
    """Write the model's outputs for each row of INPUT, in order."""
    result = run.predict(data, output, **options)
    say(f"Wrote {result['rows']:,} rows to {short(result['output'])}, from step {result['step']}.")
    if as_json:
        show_json(result)


@click.command()
@run_argument
@click.option("-o", "--output", metavar="PATH", help="NAME.keras, NAME.onnx, or a folder.")
@click.option("--part", metavar="NAME", help="Write only this sub-model, such as a generator.")
@click.option(
    "--embeddings",
    metavar="DIR",
    help="Write the parameter servers' embedding tables to Parquet files.",
)
@checkpoint_option
@json_option
def export(run: Run, as_json: bool, **options: Any) -> None:
    """Write a .keras file, an ONNX file or a SavedModel, which loads without orch."""
    result = run.export(**options)
    for path in filter(None, map(result.get, ["output", "embeddings"])):
        say(f"Wrote {short(path)}, from step {result['step']}.")
    if as_json:
        show_json(result)


COMMANDS = [evaluate, predict, export]
