"""Looking at a run, steering it, and using its model. Its folder is all that this needs."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from orchestrator.api.addresses import Location
from orchestrator.errors import JobError, JobRefused, RunFailed
from orchestrator.protocols import Metrics, Search
from orchestrator.references import child
from orchestrator.runs.events import Event, Tail
from orchestrator.runs.folder import MODEL, RunFolder, Stop
from orchestrator.runs.history import ENDED, KILLED, History
from orchestrator.runs.skimming import Skim

if TYPE_CHECKING:  # these modules are imported on use, so that `orch status` starts quickly
    from orchestrator.api.decoding import Decoder, Lines
    from orchestrator.api.inference import Which


@dataclass(frozen=True)
class Result:
    """A run that has ended without failing."""

    run: Run = field(repr=False)
    state: str  # succeeded, paused or cancelled
    step: int
    metrics: dict[str, Metrics]
    weights_sha256: str | None

    def load_model(self) -> Any:
        """The trained Keras model. This imports the run's own code, for any custom layers."""
        from orchestrator.driver.plan import setup_of
        from orchestrator.runtime.classes import named

        folder = self.run._model_folder
        is_final = self.state == "succeeded" or folder is not self.run.folder
        data = folder.store.read(MODEL) if is_final else None
        if data is None:
            why = self.state
            if self.state == "succeeded" and folder.spec().ps:
                why = "its tables were too large"
            raise JobError(f"the run has no final model ({why}). Use `run.export`.")
        setup = setup_of(folder, folder.spec(), embedded=True, summary=folder.summary())
        return named("load_model")(data, setup)


class Run:
    def __init__(self, folder: RunFolder, with_timings: bool = True) -> None:
        """Without timings, its status is quicker, but lacks the step time and the memory."""
        self.folder = folder
        self.id: str = folder.about["id"]
        self.output = folder.location
        self._skim = Skim(folder.store, with_timings)

    def __repr__(self) -> str:
        return f"Run({self.output!r})"

    # Looking

    def status(self) -> dict[str, Any]:
        """What `orch status --json` prints."""
        history, live = self._history()
        steps = self.folder.checkpoints.steps()
        caveats = [*history.caveats, *filter(None, [history.out_of_time])]
        status = {
            "id": self.id,
            "state": history.state,
            "reason": history.reason,
            "step": max(history.step, self.folder.step()) if live else history.step,
            "steps": history.plan.get("steps"),
            "output": self.output,
            "remote": self.folder.remote,
            "metrics": history.metrics,
            "weights_sha256": history.weights_sha256,
            "reproducible": not caveats,
            "reproducible_reason": " ".join(caveats) or None,
            "recoveries": history.recoveries,
            "workers": history.workers if live else 0,
            "stragglers": list(history.stragglers.values()) if live else [],
            "step_time": history.step_time or None,
            "peak_memory": history.peaks.get("peak_memory"),
            "peak_gpu_memory": history.peaks.get("peak_gpu_memory") or None,
            "checkpoints": [
                {"step": step, "path": child(self.output, self.folder.checkpoints.folder(step))}
                for step in steps
            ],
            "best": history.best if history.best and history.best["step"] in steps else None,
            "actors": [actor for _, actor in sorted(history.actors.items())] if live else [],
        }
        if self.folder.is_script:
            return status | self._script_status()
        return status | (self._sweep_status(history) if self.folder.is_sweep else {})

    def _script_status(self) -> dict[str, Any]:
        fits = [fit.status() | {"fit": fit.folder.about["fit"]} for fit in self.fits()]
        caveats = [fit["reproducible_reason"] for fit in fits if not fit["reproducible"]]
        shown = ("fit", "state", "step", "steps", "weights_sha256", "output")
        return {
            "fits": [{key: fit[key] for key in shown} for fit in fits],
            "reproducible": not caveats,
            "reproducible_reason": " ".join(dict.fromkeys(caveats)) or None,
            "stragglers": [each for fit in fits for each in fit["stragglers"]],
            "recoveries": sum(fit["recoveries"] for fit in fits),
        }

    def fits(self) -> list[Run]:
        """The runs of a script's fits, in order."""
        return [Run(folder) for folder in self.folder.fits()]

    def _sweep_status(self, history: History) -> dict[str, Any]:
        shown = ("trial", "state", "value", "params", "reason")
        trials: list[dict[str, Any]] = [
            {key: trial.get(key) for key in shown}
            | {"output": self.folder.trial(trial["trial"]).location}
            for trial in history.ranked
        ]
        if history.state in ENDED:
            for trial in trials:
                trial["state"] = trial["state"].replace("running", "paused")
        best = trials[0] | {"metric": history.plan["metric"]} if history.best_trial else None
        return {"metric": history.plan.get("metric"), "trials": trials, "best": best}

    def best_trial(self) -> Run:
        """A sweep's best trial. Evaluating, predicting and exporting a sweep use its model."""
        history, _ = self._history()
        best = history.best_trial
        if not best:
            raise JobError(f"{self.id} has no trial that has run to its end.")
        return Run(self.folder.trial(best["trial"]))

    @property
    def _model_folder(self) -> RunFolder:
        """The folder whose model is used: this run's, a sweep's best trial's, or the last fit's."""
        if fits := self.folder.fits():
            return fits[-1]
        return self.best_trial().folder if self.folder.is_sweep else self.folder

    def events(self) -> list[Event]:
        return Tail(self.folder.store).events()

    def follow(self) -> Iterator[list[Event]]:
        """Yield the events so far, and then the new ones, until the run's processes are gone."""
        tail = Tail(self.folder.store)
        while self.folder.lease.is_held():
            yield tail.events()
            time.sleep(max(0.1, self.folder.store.pace))
        yield tail.events()

    def wait(self, timeout: float | None = None) -> Result:
        """Wait for the end. Raises `RunFailed`, or `TimeoutError` and leaves the run going."""
        start = time.monotonic()
        while self.folder.lease.is_held():
            if timeout is not None and time.monotonic() - start > timeout:
                raise TimeoutError(f"{self.id} is still live after {timeout:g} s")
            time.sleep(max(0.1, self.folder.store.pace))
        history, _ = self._history()
        if history.state == "failed":
            raise (JobRefused if history.refused else RunFailed)(history.reason or "")
        return Result(self, history.state, history.step, history.metrics, history.weights_sha256)

    def _history(self) -> tuple[History, bool]:
        """The history, and whether the run is live. If all its processes died, it has failed."""
        # Look at the lease first, because a run records its end before it releases the lease.
        held = self.folder.lease.is_held()
        history = self._skim.history()
        if self.folder.remote and not history.attempts and not self.folder.exists():
            raise JobError("{cluster} no longer has {location}.".format(**self.folder.remote))
        if not held and history.state not in ENDED and not self.folder.lease.is_held():
            history.state = "failed"
            history.reason = KILLED
        return history, history.state not in ENDED

    def fetch(self, output: Location | None = None) -> str:
        """Copy the run to this machine: into its stub, or to `output`. Returns where it is."""
        from orchestrator.api import fetching

        return fetching.fetch(self.folder, os.fspath(output) if output else None)

    # Steering. Each method returns at once. Use `wait` to wait for a stop.

    def pause(self, now: bool = False) -> None:
        """Stop after a step, with a checkpoint. With `now`, fall back on the last one instead."""
        self._stop("paused", now)

    def cancel(self, now: bool = False) -> None:
        self._stop("cancelled", now)

    def scale(self, workers: int) -> None:
        from orchestrator.spec.job_rules import too_many_workers

        self._check_live("scaled")
        if self.folder.is_sweep:
            raise JobError("a sweep has no workers. Scale a trial, or set sweep.parallel.")
        if type(workers) is not int or workers < 1:
            raise JobError(f"a run needs a whole number of workers, at least 1, not {workers!r}.")
        if self.folder.is_script:  # the live fit changes now, and later ones start with as many
            for fit in self.fits():
                if fit.folder.lease.is_held():
                    fit.scale(workers)
        elif workers > (shards := self.folder.spec().train.shards or 1):
            raise JobError(too_many_workers(workers, shards))
        elif workers < 2 and self.folder.spec().cluster.audit:
            raise JobError("the run has cluster.audit, and an audit needs a second worker.")
        self.folder.ask("workers", workers)

    def _stop(self, state: Stop, now: bool) -> None:
        history, live = self._history()
        if history.state == state:
            return
        if not live and (history.state, state) == ("paused", "cancelled"):
            self.folder.record("state", state=state)
            self.folder.store.seal()
            return
        self._check_live(state)
        self.folder.ask("stop", state)
        if now:
            self.folder.ask("now", True)

    def _check_live(self, what: str) -> None:
        history, live = self._history()
        if not live:
            raise JobError(f"{self.id} is not live ({history.state}), so it can't be {what}.")

    # Using the model

    def evaluate(
        self,
        data: Location | None = None,
        *,
        checkpoint: Which = None,
        workers: int = 1,
        address: str | None = None,
        episodes: int | None = None,
        simulators: int | None = None,
        gif: Location | None = None,
        problem: str | None = None,
    ) -> dict[str, Any]:
        """Score a checkpoint on the job's evaluation rows, or on `data`.

        An RL run is scored on the job's episodes, or on that many. `gif` saves the first.
        In a sequence run, `data` is for the first problem, or for the one that is named.
        """
        from orchestrator.api import inference

        rl_options = {"episodes": episodes, "simulators": simulators, "gif": gif}
        return inference.evaluate(
            self._model_folder, data, checkpoint, workers, address, problem, **rl_options
        )

    def predict(
        self,
        data: Location,
        output: Location,
        *,
        keep: Sequence[str] = (),
        checkpoint: Which = None,
        workers: int | None = None,
        address: str | None = None,
    ) -> dict[str, Any]:
        """Write the outputs for each row of `data`, in order, with the columns in `keep`.

        An `output` with no ending is a folder, which gets those that are images as PNG files.
        """
        from orchestrator.api import inference

        return inference.predict(
            self._model_folder, data, output, keep, checkpoint, workers, address
        )

    def decode(
        self,
        lines: Lines | None = None,
        *,
        references: Lines | None = None,
        save_inputs: Location | None = None,
        checkpoint: Which = None,
        workers: int = 1,
        address: str | None = None,
        **search: Any,
    ) -> dict[str, Any]:
        """The `outputs` and `beams` for a file or a list of lines, and their `metrics` against any
        references. With no lines, the evaluation rows. `search` takes the fields of `Search`.

        For images or audio, the lines are paths, and a folder or a glob will do. `save_inputs` is a
        folder that then gets each input, with its output beside it."""
        from orchestrator.api import decoding

        where = checkpoint, workers, address
        return decoding.decode(
            self._model_folder, lines, references, *where, Search(**search), save_inputs
        )

    def decoder(
        self,
        *,
        checkpoint: Which = None,
        workers: int = 1,
        address: str | None = None,
        **search: Any,
    ) -> AbstractContextManager[Decoder]:
        """Keep the model loaded: `with run.decoder() as decode: decode(["a line"])`."""
        from orchestrator.api import decoding

        return decoding.decoder(self._model_folder, checkpoint, workers, address, Search(**search))

    def export(
        self,
        output: Location | None = None,
        *,
        checkpoint: Which = None,
        embeddings: Location | None = None,
        part: str | None = None,
    ) -> dict[str, Any]:
        """Write a `.keras` or an `.onnx` file; or for a path with no such ending, a SavedModel.

        `part` names a sub-model to write in place of the whole, such as a GAN's generator.
        `embeddings` is a folder, which gets a Parquet file for each parameter-server table.
        """
        from orchestrator.api import inference

        if output is None and embeddings is None:
            raise JobError("say where to write: -o PATH for the model, or --embeddings DIR.")
        if part is not None and not (output and part):
            raise JobError("--part needs a sub-model's name, and -o PATH to write it to.")
        folder = self._model_folder
        done = {} if output is None else inference.export(folder, output, checkpoint, part)
        if embeddings is not None:  # of the same step, even if the run has moved on
            done |= inference.export_embeddings(folder, embeddings, done.get("step", checkpoint))
        return done
