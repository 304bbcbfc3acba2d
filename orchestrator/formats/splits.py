"""Refusing a folder that holds both the training split of a dataset and its held-out ones."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Sequence

from orchestrator.errors import JobError, listed
from orchestrator.formats.files import File, Folder
from orchestrator.references import child, is_uri

_SPLIT = re.compile(
    r"(?i)(?<![a-z])(train(?:ing)?|test(?:ing)?|val(?:id|idation)?|dev|eval)(?![a-z])"
)


def check_one_split(source: str, files: Sequence[File]) -> None:
    """Raise a `JobError` if the source is a folder whose `files` belong to several splits.

    A glob or a list of sources may join splits, because the user then clearly means to.
    """
    if files[0].run_format == 1:
        return
    folder = (source.partition("?")[0] if is_uri(source) else source).rstrip("/") + "/"
    first = files[0]
    if isinstance(first, Folder):
        paths = [name.rpartition("/")[0] + "/" for name in first.members]
    else:
        paths = [file.name[len(folder) :] for file in files if file.name.startswith(folder)]
    if len(paths) < 2:
        return

    selectors = _saved_splits(source) or _named_splits(paths)
    if len(selectors) > 1:
        training = next(
            (name for name in selectors if name.startswith("train")), next(iter(selectors))
        )
        raise JobError(
            f"{source} holds the splits {listed(sorted(selectors))}, which would be joined. Name "
            f"one of them, like {child(source, selectors[training])}. To join some, list each."
        )


def _saved_splits(source: str) -> dict[str, str]:
    """Return the splits of a Hugging Face `DatasetDict`. Each is a subfolder, with any name."""
    index = File(child(source, "dataset_dict.json"))
    if not index.exists():
        return {}
    with index.open() as file:
        try:
            return {name: name for name in json.loads(file.read())["splits"]}
        except (ValueError, KeyError, TypeError):
            raise JobError(f"{index.name} is damaged. Save the dataset again.") from None


def _named_splits(paths: Sequence[str]) -> dict[str, str]:
    """Map each split that the paths mention to a subfolder or a glob that selects it.

    Splits of one dataset have the same text before the split's name. So `iris_train` and
    `iris_test` are splits, and the classes `bullet_train` and `test_tube` are not.
    """
    by_prefix: dict[str, dict[str, str]] = defaultdict(dict)
    for path in paths:
        for found in _SPLIT.finditer(path):
            rest, slash, _ = path[found.end() :].partition("/")
            selector = path[: found.end()] + (rest if slash else "*")
            by_prefix[path[: found.start()]].setdefault(found[0].lower(), selector)
    for selectors in by_prefix.values():
        if len(selectors) > 1 and any(name.startswith("train") for name in selectors):
            return selectors
    return {}
