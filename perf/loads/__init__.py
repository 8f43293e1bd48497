"""The loads of the row `bounded`. Each is written for its first size, and `Trial.sized` multiplies that."""

from collections.abc import Callable

from kit.trial import Trial

from . import clients, keys, partitions, replicas

LOADS: dict[str, Callable[[Trial], None]] = {
    load.__name__.replace("_", "-"): load
    for load in (
        keys.hot_key,
        keys.delete_in_a_large_group,
        keys.scattered_deletes,
        keys.long_marker_lists,
        keys.tiny_records,
        keys.rule_change,
        keys.key_marker,
        partitions.many_partitions,
        partitions.tiny_segments,
        replicas.wiped_node,
        replicas.slow_catch_up,
        replicas.short_deadline,
        clients.slow_readers,
        clients.open_transaction,
    )
}
