"""A JSON Schema of the job file, with which an editor completes its keys and checks its values.

It is made from the sections' own types. It checks each key alone, and leaves the rules between keys
to `orch validate`.
"""

from __future__ import annotations

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from orchestrator.spec import kfac
from orchestrator.spec.algorithms import ALGORITHMS
from orchestrator.spec.job import Spec
from orchestrator.spec.job_defaults import OPTIMIZERS
from orchestrator.spec.models import MODELS
from orchestrator.spec.schedules import DECAYS
from orchestrator.spec.sections import TEXT

_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_NULL: JsonSchemaValue = {"type": "null"}


def job_schema() -> dict[str, Any]:
    schema = Spec.model_json_schema(schema_generator=_JobFileSchema)
    sections, keys = schema["$defs"], schema["properties"]
    del keys["script"], sections["Script"]  # only orch writes that section

    # What a job file may give by a name, which is looked up before the sections are checked.
    problem = {"anyOf": [TEXT, {"$ref": "#/$defs/Problem"}]}
    keys["problems"] = _or(problem, {"type": "array", "items": problem}, _NULL)
    sections["Problem"]["properties"]["problem"] = TEXT
    del sections["Problem"]["required"]
    _widen(sections["Sweep"], "space", TEXT)
    _widen(sections["Data"], "label", {"type": "object"})

    # Names to complete. A user may register others, so these are only suggestions.
    optimizers = [*map(str.lower, OPTIMIZERS), kfac.NAME]
    keys["model"]["examples"] = ["model.py:build", *MODELS]
    sections["Rl"]["properties"]["algorithm"]["examples"] = list(ALGORITHMS)
    sections["Rl"]["required"] = ["algorithm"]  # a registered one may bring the other keys
    sections["Train"]["properties"]["optimizer"]["examples"] = optimizers
    sections["Schedule"]["anyOf"][0]["properties"]["decay"]["examples"] = list(DECAYS)
    schema = _with_standard_bounds(schema)
    return {"$schema": _JobFileSchema.schema_dialect, **schema, "title": "An orch job"}


class _JobFileSchema(GenerateJsonSchema):
    """Pydantic describes a value as it is once parsed. This adds the forms that are written."""

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        parsed = super().function_before_schema(schema)
        function = schema["function"]["function"]
        written = getattr(function, "written_as", None)
        return _or(parsed, *written(parsed)) if written else parsed

    def tagged_union_schema(self, schema: Any) -> JsonSchemaValue:
        """The written forms of two branches may overlap, and `oneOf` would refuse those."""
        return _or(*map(self.generate_inner, schema["choices"].values()))

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        """A key that is left blank has its default."""
        described = super().default_schema(schema)
        default = described.pop("default", None)
        is_plain = default is not None and not isinstance(default, dict)
        return _or(described, _NULL) | ({"default": default} if is_plain else {})

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        """Unknown keys are refused in the section's mapping, and not in its short forms."""
        described = super().model_schema(schema)
        if "anyOf" in described:
            described["anyOf"][0]["additionalProperties"] = described.pop("additionalProperties")
        return described

    def int_schema(self, schema: Any) -> JsonSchemaValue:
        """The bounds of 64 bits are left out, since an editor's numbers can't hold them."""
        described = super().int_schema(schema)
        return {key: v for key, v in described.items() if v not in (2**63, -(2**63))}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _with_standard_bounds(value: Any) -> Any:
    """Pydantic leaves its own names on a bound that is added to a type with a parser."""
    if isinstance(value, dict):
        bounds = {_BOUNDS[key]: each for key, each in value.items() if key in _BOUNDS}
        return {k: _with_standard_bounds(v) for k, v in value.items() if k not in _BOUNDS} | bounds
    return list(map(_with_standard_bounds, value)) if isinstance(value, list) else value


def _or(*schemas: JsonSchemaValue) -> JsonSchemaValue:
    choices: list[JsonSchemaValue] = []
    for schema in schemas:
        for each in schema["anyOf"] if schema.keys() == {"anyOf"} else [schema]:
            if each not in choices:
                choices.append(each)
    return {"anyOf": choices}


def _widen(section: JsonSchemaValue, key: str, other: JsonSchemaValue) -> None:
    section["properties"][key] = _or(section["properties"][key], other)
