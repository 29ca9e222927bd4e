"""Functions that continue where they were stopped."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, TypeVar

T = TypeVar("T")


def checkpointing(steps: Callable[..., Generator[Any, None, T]]) -> Callable[..., T]:
    """Makes a function of a generator that yields its state after each step, and returns its result.

    Given to an `Executor`, it is saved only while it rests at a `yield`. After an interruption it is
    called again, with the saved value as its parameter `state`.
    """
    if not inspect.isgeneratorfunction(steps) or "state" not in inspect.signature(steps).parameters:
        raise TypeError(
            "a checkpointing function must have a parameter `state`, and yield its state"
        )

    @functools.wraps(steps)
    def to_the_end(*args: Any, **kwargs: Any) -> T:
        running = steps(*args, **kwargs)
        try:
            while True:
                next(running)
        except StopIteration as end:
            result: T = end.value
            return result

    # A node needs this, and no Gleaner of its own.
    vars(to_the_end)["gleaner_steps"] = steps
    return to_the_end
