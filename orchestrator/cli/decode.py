"""`orch decode`: generate text with a sequence model."""

from __future__ import annotations

import io
import os
import re
import sys
from contextlib import suppress
from typing import Any

import click

from orchestrator.api.run import Run
from orchestrator.cli.models import checkpoint_option
from orchestrator.cli.output import json_option, say, show, show_json
from orchestrator.cli.runs import run_argument
from orchestrator.errors import JobError
from orchestrator.references import is_uri
from orchestrator.runs.events import format_metrics
from orchestrator.storage.store import DiskStore
from orchestrator.text import encoding_of


@click.command()
@run_argument
@click.argument("lines", metavar="[INPUT]", required=False)
@click.option("-i", "--interactive", is_flag=True, help="Answer each line as it is typed.")
@click.option("-o", "--output", metavar="FILE", help="Write to FILE instead of stdout.")
@click.option("--references", metavar="FILE", help="Score against FILE: one line per input line.")
@click.option("--save-inputs", metavar="DIR", help="Save each image or sound beside its output.")
@click.option("--problem", metavar="NAME", help="The problem to decode. [default: the first]")
@click.option("--beam-size", type=int, help="[default: 4]")
@click.option("--length-penalty", type=float, help="Higher favours longer outputs. [default: 0.6]")
@click.option(
    "--extra-length", type=int, help="How many tokens longer than its input an output may be."
)
@click.option("--all-beams", is_flag=True, help="Print every beam and its score, tab-separated.")
@click.option("--scores", is_flag=True, help="Print a tab and the score after each output.")
@click.option(
    "--temperature",
    type=float,
    help="Sample at this temperature. [default: 1, if the problem has no source]",
)
@click.option("--seed", type=int, help="The seed for sampling. [default: 0]")
@checkpoint_option
@click.option("--workers", type=click.IntRange(1), default=1, show_default=True)
@json_option
def decode(
    run: Run,
    lines: str | None,
    interactive: bool,
    output: str | None,
    references: str | None,
    save_inputs: str | None,
    scores: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Write a sequence model's output for each line of INPUT, in order.

    INPUT is a text file, or - for stdin. If the problem reads images or audio, the lines are paths;
    or INPUT is such a file, a folder or a glob. Without it, the problem's evaluation rows are
    decoded and scored.
    """
    scores = scores or options["all_beams"]
    if interactive:
        if lines or output or references or save_inputs or as_json:
            raise JobError(
                "--interactive takes no INPUT, --output, --references, --save-inputs or --json."
            )
        _decode_interactively(run, scores, options)
        return
    inputs = [os.path.realpath(path) for path in (lines, references) if path]
    if output and os.path.realpath(output) in inputs:
        raise JobError(f"{output} is also an input. Write to another file.")

    given = _read_stdin(run.folder.spec().data.encoding) if lines == "-" else lines
    result = run.decode(given, references=references, save_inputs=save_inputs, **options)
    text = [_format_beams(beams, scores) for beams in result["beams"]]
    if len(files := result.get("files", [])) > 1:
        names = (file if is_uri(file) else os.path.relpath(file) for file in files)
        text = [f"{name}\t{line}" for name, line in zip(names, text, strict=True)]
    if output:
        folder, name = os.path.split(os.path.abspath(output))
        DiskStore(folder).write(name, "".join(f"{line}\n" for line in text).encode())
    if as_json:
        show_json(result)
    elif text and not output:
        show("\n".join(text))
    if result["metrics"]:
        say(f"{result['problem']} at step {result['step']}  {format_metrics(result['metrics'])}")


def _decode_interactively(run: Run, scores: bool, options: dict[str, Any]) -> None:
    with run.decoder(**options) as decoder:
        is_terminal = sys.stdin.isatty()
        if is_terminal:
            import readline  # noqa: F401  (it gives `input` editing and a history)

            say(f"Step {decoder.step} is loaded. Ctrl-D ends.")
        with suppress(EOFError):
            while True:
                line = input("> " if is_terminal and sys.stdout.isatty() else "")
                beams = decoder([line])["beams"][0]
                show(_format_beams(beams, scores))


def _read_stdin(encoding: str | None) -> list[str]:
    from orchestrator.formats import decoding, texts

    data = sys.stdin.buffer.read()
    codec = encoding_of(data, encoding)
    lines = decoding.lines_of(io.BytesIO(data), codec, "stdin", texts.LONGEST_LINE)
    return list(texts.stripped(lines, "stdin"))


def _format_beams(beams: list[dict[str, Any]], scores: bool) -> str:
    if not scores:
        return re.sub(r"[\r\n]", " ", beams[0]["text"]) if beams else ""
    texts = [re.sub(r"[\t\r\n]", " ", beam["text"]) for beam in beams]
    return "\t".join(
        f"{text}\t{beam['score']:.4f}" for text, beam in zip(texts, beams, strict=True)
    )
