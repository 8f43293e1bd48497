"""Rules and markers on very large groups, and on very many."""

from functools import cache

from kit.process import expect
from kit.trial import Trial
from kit.wire import GZIP, batch

ROW = 1000


@cache
def of_one_key(count: int) -> bytes:
    return batch([(b"hot", b"v", {})] * count)


@cache
def of_distinct_keys(first: int, count: int, value_bytes: int, attributes: int = 0) -> bytes:
    return batch([(key.to_bytes(3), bytes(value_bytes), {}) for key in range(first, first + count)], attributes)


def fill(trial: Trial, records: int) -> None:
    """Writes this many records of one key."""
    whole, rest = divmod(records, 10 * ROW)
    for count in [10 * ROW] * whole + [rest] * bool(rest):
        trial.spread("t", 1, of_one_key(count))


def expect_live(trial: Trial, count: int) -> None:
    live = trial.broker.total("t", "live_records")
    expect(live == count, f"{live} records are live, and {count} should be")


def hot_key(trial: Trial) -> None:
    """whittle.keep=1000000 on one full key, a restart, and then batches of 1,000 records"""
    kept = trial.sized(1_000_000)
    trial.start(128)
    trial.must_create("t", 1, {"whittle.keep": kept})
    fill(trial, kept)
    trial.stop(cleanly=True)
    trial.resume()
    with trial.timing(100 * ROW):
        for _ in range(100):
            trial.spread("t", 1, of_one_key(ROW))
    expect_live(trial, kept)


def delete_from_a_full_group(trial: Trial, group: int, step: int, *, restarts: bool = False) -> None:
    trial.start(512)
    trial.must_create("t", 1, {"whittle.keep": group})
    fill(trial, group)
    if restarts:
        trial.stop(cleanly=True)
        trial.resume()
    offsets = range(ROW, ROW + ROW * step, step)
    deletions = batch([(b"hot", b"v", {b"whittle.delete": b"%d" % offset}) for offset in offsets])
    with trial.timing(ROW):
        trial.spread("t", 1, deletions)
    # Only the first record pushed one out, since each deletion made room for the next.
    expect_live(trial, group - 1)


def delete_in_a_large_group(trial: Trial) -> None:
    """1,000 records that each delete one of 2,000 neighbouring offsets, in a full group of a million"""
    delete_from_a_full_group(trial, max(4 * ROW, trial.sized(1_000_000)), 2)


def scattered_deletes(trial: Trial) -> None:
    """the same, with the offsets spread over the whole group, and after a restart, so that at both sizes it is on disk"""
    group = max(4 * ROW, trial.sized(1_000_000))
    delete_from_a_full_group(trial, group, group // ROW - 1, restarts=True)


def long_marker_lists(trial: Trial) -> None:
    """one request of 15 KB, in which each batch has a compressed whittle.delete of 262,144 offsets"""
    listed = batch([(b"k", b"v", {}), (b"k", b"v", {b"whittle.delete": b",".join([b"0"] * 262_144)})], GZIP)
    topics = [f"t{n}" for n in range(trial.sized(15_000 // len(listed)))]
    trial.start(512)
    for topic in topics:
        trial.must_create(topic, 1, {})
    with trial.timing(2 * len(topics)):
        trial.accepted(trial.connection().produce({topic: {0: listed} for topic in topics}))


def tiny_records(trial: Trial) -> None:
    """one compressed request of 3.2 million keys under whittle.keep=first"""
    partitions, each = round(8 * trial.factor), trial.rig.scaled(400_000)
    keys = of_distinct_keys(0, each, 0, GZIP)
    trial.start(256)
    trial.must_create("t", partitions, {"whittle.keep": "first", "max.message.bytes": 4 << 20})
    at_once, stored = (40 << 20) // len(keys), 0
    with trial.timing(partitions * each):
        for first in range(0, partitions, at_once):
            some = range(first, min(first + at_once, partitions))
            stored += trial.accepted(trial.connection().produce({"t": dict.fromkeys(some, keys)}))
    expect_live(trial, stored * each)


def rule_change(trial: Trial) -> None:
    """a rule is set on 150 partitions of 3 MiB"""
    partitions, each = trial.sized(150), 9000
    trial.start(256)
    trial.must_create("t", partitions, {})
    for third in range(3):
        trial.spread("t", partitions, of_distinct_keys(third * each, each, 100))
    with trial.timing(partitions * 3 * each):
        trial.broker.alter("t", "whittle.keep=1")
        # This replaces a record, so it is acknowledged only once its partition has its index.
        trial.spread("t", partitions, of_distinct_keys(0, 1, 100))
    expect_live(trial, partitions * 3 * each)


def key_marker(trial: Trial) -> None:
    """a million records of one key, and then a marker that ends them"""
    records = trial.sized(1_000_000)
    trial.start(128)
    trial.must_create("t", 1, {})
    with trial.timing(records):
        fill(trial, records)
        trial.spread("t", 1, batch([(b"hot", b"last", {b"whittle.purge.key.keep": b"1"})]))
    expect_live(trial, 1)
