"""Replacing a part of Keras or TensorFlow for a while, and usually for one thread only.

Modules and classes are shared by the whole process. While one thread traces a step, another runs
the user's `data.transform` for the next batches, and it must see the libraries unpatched.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patched(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """In the calling thread, replace a function, a method or a read-only property's getter."""
    original = getattr(owner, name)
    is_property = isinstance(original, property)
    usual = original.fget if is_property else original
    threads = {threading.get_ident()}

    @functools.wraps(usual)  # Keras reads the signature of a layer's `call`
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        function = replacement if threading.get_ident() in threads else usual
        return function(*args, **kwargs)

    is_inherited = name not in vars(owner)
    stored = None if is_inherited else vars(owner)[name]  # a staticmethod, say, as it was defined
    setattr(owner, name, property(dispatch) if is_property else dispatch)
    try:
        yield
    finally:
        if is_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, stored)
        threads.clear()  # code that was imported meanwhile may have kept `dispatch`


@contextmanager
def overridden(instance: Any, **methods: Callable[..., Any]) -> Iterator[None]:
    """Replace some methods of one object, in every thread."""
    attributes = vars(instance)
    own = {name: attributes[name] for name in methods if name in attributes}
    attributes.update(methods)
    try:
        yield
    finally:
        for name in methods:
            del attributes[name]
        attributes.update(own)


def classes_defining(base: type, name: str) -> set[Any]:
    """Of a class and all its subclasses, those that have their own attribute of that name."""
    own = {base} if name in vars(base) else set()
    subclasses: list[type] = base.__subclasses__()
    return own.union(*(classes_defining(each, name) for each in subclasses))
