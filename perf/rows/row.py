"""A row is a function that measures, with its targets."""

from collections.abc import Callable
from dataclasses import dataclass

from kit.results import Samples, Target
from kit.rig import Rig


@dataclass(frozen=True)
class Row:
    name: str
    summary: str
    targets: list[Target]
    measure: Callable[[Rig], Samples]


def row(*targets: Target) -> Callable[[Callable[[Rig], Samples]], Row]:
    """Makes a row of a function. Its name and docstring are what `perf/run --help` shows."""

    def make(measure: Callable[[Rig], Samples]) -> Row:
        name = measure.__name__.replace("_", "-")
        return Row(name, measure.__doc__ or "", list(targets), measure)

    return make
