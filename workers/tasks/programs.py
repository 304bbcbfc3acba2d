"""Which program trains a model that learns by one loss."""

from __future__ import annotations

from orchestrator.spec.job import Spec
from workers.kfac.program import KfacProgram
from workers.programs.compiled import CompiledProgram


def program_class(spec: Spec) -> type[CompiledProgram]:
    return KfacProgram if spec.train.uses_kfac else CompiledProgram
