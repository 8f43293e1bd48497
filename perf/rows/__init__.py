"""The rows of the comparison, in the order in which they run."""

from . import background, bounded, cluster, coordinators, keep, keys, moving, speed
from .row import Row

ROWS: dict[str, Row] = {
    row.name: row
    for module in (speed, background, keep, keys, coordinators, moving, cluster, bounded)
    for row in vars(module).values()
    if isinstance(row, Row)
}
