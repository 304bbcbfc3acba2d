"""Walking through Gymnasium's Dict and Tuple spaces, which nest other spaces."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gymnasium import spaces

Space = spaces.Space[Any]
Path = tuple[str | int, ...]  # the keys that lead into nested Dicts and Tuples


def children(space: spaces.Dict | spaces.Tuple[Any]) -> Mapping[Any, Space]:
    inner = space.spaces
    return inner if isinstance(inner, Mapping) else dict(enumerate(inner))


def leaves(space: Space, path: Path = ()) -> Iterator[tuple[Path, Space]]:
    """Each space that is not a Dict or a Tuple, with its path."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in children(space).items():
            yield from leaves(child, (*path, key))
    else:
        yield path, space


def nested(space: Space, values: Iterable[Any], mapping: Any = dict, sequence: Any = list) -> Any:
    """Arrange one value for each leaf in the space's own structure."""
    rest = iter(values)

    def build(space: Space) -> Any:
        if isinstance(space, spaces.Dict):
            return mapping({key: build(inner) for key, inner in space.items()})
        if isinstance(space, spaces.Tuple):
            return sequence([build(inner) for inner in space])
        return next(rest)

    return build(space)


def place_of(path: Path) -> str:
    """The path as the user would write it, such as `observation['lamps'][1]`."""
    return "observation" + "".join(f"[{key!r}]" for key in path)
