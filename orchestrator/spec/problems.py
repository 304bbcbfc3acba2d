"""The problems of a sequence job: where their rows are, and how those become tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Discriminator, Field, Tag, model_validator

from orchestrator.errors import JobError, nearest
from orchestrator.spec.media import Frames, Patches
from orchestrator.spec.sections import Count, Rules, Section, Text, Texts, enforce, written_as

Kind = Literal["characters", "words", "subwords", "classes"]
Side = Literal["source", "target"]
MAX_LENGTH = 256  # tokens, by default


class Parallel(Section):
    """Parallel text files: line N of the source is paired with line N of the target."""

    source: Texts
    target: Texts


RowSources = Annotated[
    Annotated[Texts, Tag("<sources>")] | Annotated[Parallel, Tag("<parallel>")],
    Discriminator(lambda rows: "<parallel>" if isinstance(rows, dict | Parallel) else "<sources>"),
]


class Tokens(Section):
    source: Kind = "characters"
    target: Kind = "characters"

    @model_validator(mode="before")
    @classmethod
    @written_as({"enum": list(get_args(Kind))})
    def _one_kind_for_both(cls, values: Any) -> Any:
        return {"source": values, "target": values} if isinstance(values, str) else values


class Problem(Section):
    """A problem with its own rows, or a variant of one: only a name, and `reverse` or `copy`."""

    name: Annotated[Text, Field(max_length=60)]
    train: RowSources | None = None
    eval: RowSources | None = None
    eval_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    source: Text | None = None
    target: Text | None = None
    tokens: Tokens | None = None
    image: Patches | None = None  # if the source is images
    audio: Frames | None = None
    vocab_size: Annotated[Count, Field(le=1_000_000)] | None = None
    max_length: Annotated[Count, Field(le=65_536)] | None = None
    reverse: Text | None = None
    copy_of: Text | None = Field(default=None, alias="copy")

    @property
    def has_eval(self) -> bool:
        return self.eval is not None or self.eval_fraction is not None

    @property
    def has_source(self) -> bool:
        return isinstance(self.train, Parallel) or self.source is not None

    @property
    def medium(self) -> Patches | Frames | None:
        """What the source is, unless it is text."""
        return self.image or self.audio

    @property
    def medium_name(self) -> str | None:
        return "image" if self.image else "audio" if self.audio else None

    def sources(self) -> dict[str, str]:
        """Return every file or function that the problem reads, by its job key."""
        found: dict[str, str] = {}
        for key, rows in {"train": self.train, "eval": self.eval}.items():
            if isinstance(rows, Parallel):
                lists = {f"{key}.source": rows.source, f"{key}.target": rows.target}
            else:
                lists = {key: rows or []}
            for prefix, names in lists.items():
                found |= {f"{prefix}.{index}": name for index, name in enumerate(names)}
        return found

    def located(self, locate: Callable[[str], str]) -> Self:
        """Return a copy in which `locate` has been applied to every source."""

        def moved(rows: Any) -> Any:
            if isinstance(rows, Parallel):
                return Parallel(source=moved(rows.source), target=moved(rows.target))
            return None if rows is None else [locate(source) for source in rows]

        return self.model_copy(update={"train": moved(self.train), "eval": moved(self.eval)})


class ProblemView:
    """A problem as the model sees it: whose rows it reads, and which side is input and output.

    `origin` is the problem that has the rows. For a variant, it is the one reversed or copied.
    """

    def __init__(self, problem: Problem, problems: list[Problem]) -> None:
        origin = problem.reverse or problem.copy_of or problem.name
        self.name = problem.name
        self.origin = next(other for other in problems if other.name == origin)
        first: Side = "source" if self.origin.has_source else "target"
        self.source: Side | None = "source" if self.origin.has_source else None
        self.target: Side = "target"
        if problem.reverse:
            self.source, self.target = "target", "source"
        elif problem.copy_of:
            self.source = self.target = first
        self.max_length = self.origin.max_length or MAX_LENGTH

    @property
    def text_sides(self) -> list[Side]:
        return (
            [self.source, self.target] if self.source and not self.origin.medium else [self.target]
        )

    @property
    def predicts_class(self) -> bool:
        return self.kind(self.target).startswith("classes")

    def kind(self, side: Side) -> str:
        """The name of its range of the vocabulary. No other problem shares a problem's classes."""
        kind: Kind = getattr(self.origin.tokens or Tokens(), side)
        return f"classes of {self.origin.name}" if kind == "classes" else kind


def media_of(problems: list[Problem] | None) -> dict[str, int]:
    """The width of the vectors of each medium that those problems read, by its name."""
    return {p.medium_name: p.medium.width for p in problems or [] if p.medium and p.medium_name}


def views(problems: list[Problem] | None) -> list[ProblemView]:
    return [ProblemView(problem, problems or []) for problem in problems or []]


def chosen(problems: list[Problem] | None, name: str | None) -> ProblemView:
    """Return the problem called `name`, or the first problem if `name` is None."""
    named = {view.name: view for view in views(problems)}
    if name is not None and name not in named:
        raise JobError(f"the run has no problem {name!r}. {nearest(name, named)}")
    return named[name or next(iter(named))]


def scored_on(problems: list[Problem], name: str | None, rows: list[str]) -> list[Problem]:
    """Return the problems with `rows` as their only evaluation rows.

    The rows go to the named problem's origin, so its other variants are scored on them too.
    """
    origin = chosen(problems, name).origin
    return [
        each.model_copy(update={"eval": rows if each is origin else None, "eval_fraction": None})
        for each in problems
    ]


def check(problems: list[Problem]) -> None:
    origins = {problem.name: problem for problem in problems if problem.train}
    for index, problem in enumerate(problems):
        is_duplicate = any(other.name == problem.name for other in problems[:index])
        own_rules = _variant_rules if problem.reverse or problem.copy_of else _rules
        rules: Rules = [
            (is_duplicate, "name", f"two problems are named {problem.name!r}."),
            ("/" in problem.name, "name", "a metric is named PROBLEM/METRIC, so leave out the /."),
            *own_rules(problem, origins),
        ]
        enforce(rules, f"problems.{index}.")


def _rules(problem: Problem, origins: dict[str, Problem]) -> Rules:
    parts = [rows for rows in (problem.train, problem.eval) if rows]
    parallel = [isinstance(rows, Parallel) for rows in parts]
    tokens = problem.tokens or Tokens()
    reads_text = problem.has_source and not problem.medium
    kinds = {tokens.target, tokens.source if reads_text else tokens.target}
    return [
        (not problem.train, "train", "this key is required, except in a reverse or a copy."),
        (problem.eval and problem.eval_fraction, "eval_fraction", "set this or eval."),
        (problem.source and not problem.target, "target", "name the column to predict here."),
        (any(parallel) and not all(parallel) and not problem.source, "eval",
         "give train and eval in the same way, or name the table's columns in source and target."),
        (not problem.has_source and tokens.source not in (Tokens().source, tokens.target), "tokens",
         f"{problem.name!r} has no source. Give its target's kind, as in tokens: {tokens.source}."),
        (problem.vocab_size and kinds <= {"characters", "classes"}, "vocab_size",
         "every character or class is kept. Leave this out, or set tokens to words or subwords."),
        (reads_text and tokens.source == "classes", "tokens",
         "only a target can be a class. Write tokens: {source: words, target: classes}."),
        (not problem.has_source and tokens.target == "classes", "source",
         "a class is predicted from a source. Name its column here."),
        *_media_rules(problem, origins),
    ]  # fmt: skip


def _media_rules(problem: Problem, origins: dict[str, Problem]) -> Rules:
    if not (problem.medium and (key := problem.medium_name)):
        return []
    image = problem.image
    width = media_of(list(origins.values())).get(key, problem.medium.width)
    tokens = problem.tokens or Tokens()
    return [
        (image and problem.audio, "audio", "a source is either images or audio. Keep one."),
        (not problem.source or any(isinstance(r, Parallel) for r in (problem.train, problem.eval)),
         "source", f"name the column that has the files, or their paths. A folder's is {key!r}."),
        (tokens.source not in (Tokens().source, tokens.target), "tokens",
         f"the source is {key}, so give only the target's kind."),
        (image and (image.size[0] % image.patch[0] or image.size[1] % image.patch[1]),
         "image.patch", "image.size must be a multiple of this, down and across."),
        (image and image.count > (problem.max_length or MAX_LENGTH), "image.patch",
         f"an image makes {image and image.count} patches. Use larger ones, or raise max_length."),
        (width != problem.medium.width, key,
         f"the model has one input for {key}, but this problem's vectors have "
         f"{problem.medium.width} numbers, and a later one's have {width}. Make them alike."),
    ]  # fmt: skip


def _variant_rules(problem: Problem, origins: dict[str, Problem]) -> Rules:
    key, name = ("reverse", problem.reverse) if problem.reverse else ("copy", problem.copy_of or "")
    extra = next(iter(problem.model_dump(exclude_none=True).keys() - {"name", key}), None)
    return [
        (extra, extra or "", f"a problem with {key} takes all but its name from {name!r}."),
        (name not in origins, key,
         f"no problem with rows is named {name!r}. {nearest(name, origins)}"),
        (problem.reverse and name in origins and not origins[name].has_source, key,
         f"{name!r} has no source to predict."),
        (name in origins and origins[name].medium, key,
         f"the source of {name!r} is not text, and the model can only write text."),
    ]  # fmt: skip
