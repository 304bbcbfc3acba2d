"""A job's settings, once they are checked and their defaults are filled in."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

from orchestrator.references import is_function
from orchestrator.spec import job_defaults, job_rules, rl_defaults
from orchestrator.spec.keys import JobKeys
from orchestrator.spec.sections import checked


class Spec(JobKeys):
    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Check all the settings, and fill in defaults. A `JobError` names the key at fault."""
        rl_defaults.check_placed(values.get("rl"))
        spec = checked(cls, values)
        job_rules.check_kind(spec)
        spec = checked(cls, job_defaults.with_defaults(spec))
        job_rules.check(spec)
        return spec

    def values(self) -> dict[str, Any]:
        values = self.model_dump(exclude_none=True) | {"hparams": copy.deepcopy(self.hparams)}
        for key in job_rules.NOT_WITH.get(self.kind, ()):
            section, _, name = key.rpartition(".")
            (values[section] if section else values).pop(name, None)
        if self.problems and self.data.encoding:
            values["data"] = {"encoding": self.data.encoding}
        return values

    def sources(self) -> dict[str, str]:
        """Every file or function that gives rows, by its key."""
        found: dict[str, str] = {}
        for key, sources in self.data.sources().items():
            found |= {f"data.{key}.{index}": source for index, source in enumerate(sources)}
        for index, problem in enumerate(self.problems or []):
            found |= {f"problems.{index}.{key}": s for key, s in problem.sources().items()}
        return found

    def may_be_text(self, source: str) -> bool:
        """Could that source be plain text, whose files may have any ending?"""
        with_media = [problem for problem in self.problems or [] if problem.medium]
        return bool(self.problems) and all(source not in p.sources().values() for p in with_media)

    def functions(self) -> dict[str, str]:
        """Every reference to a function, by its key."""
        named = {"model": self.model, "data.transform": self.data.transform, **self.sources()}
        named |= {"train.callbacks": self.train.callbacks, "train.objective": self.train.objective}
        named |= {f"{key}.decay": each.decay for key, each in self.train.all_schedules().items()}
        if rl := self.rl:
            named |= {"rl.env": rl.env, "rl.network": rl.network, "rl.agent": rl.agent}
            named |= {
                f"rl.wrappers.{i}": name for i, each in enumerate(rl.wrappers) for name in each
            }
        return {key: name for key, name in named.items() if name and is_function(name)}

    def located(self, locate: Callable[[str], str]) -> Self:
        """A copy with that function applied to each source of rows."""
        moved = self.problems and [problem.located(locate) for problem in self.problems]
        return self.model_copy(update={"data": self.data.located(locate), "problems": moved})

    @property
    def needs_gpu_determinism(self) -> bool:
        return self.cluster.gpus_per_worker > 0 and self.train.deterministic is not False

    def epoch_length(self, steps_per_epoch: int) -> int:
        """In the unit of `length`. In an RL job, an epoch is the time between two evaluations."""
        return (self.eval.every or 0) if self.rl else steps_per_epoch

    def replace(self, section: str, **changes: Any) -> Self:
        """A copy with some keys of one section changed, unchecked."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=changes)})
