"""Replicas of three nodes that must catch up past a sweep."""

import shutil
import time

from kit.process import Word, wait_for
from kit.trial import TIME, Trial
from kit.wire import batch

from .keys import of_distinct_keys, of_one_key

IN_SYNC = "seconds until in sync"
RECORDS_PER_MIB = 1000
SWEPT_SOON = {"max.compaction.lag.ms": 1000, "segment.bytes": 1 << 20}


def replicas_in_sync(trial: Trial) -> set[int]:
    """Each count that some partition has."""
    return {len(row["in_sync_replicas"]) for row in trial.broker.topic_command("describe", "t")["partitions"]}


def copy_again(trial: Trial, partitions: int, mebibytes: int, memory_mib: int, *flags: Word) -> None:
    trial.start(memory_mib, *flags, nodes=3, shards=1)
    trial.must_create("t", partitions, SWEPT_SOON)
    trial.spread("t", partitions, batch([(b"k", b"swept", {b"whittle.delete": b"self"})]))
    for _ in range(mebibytes):
        trial.spread("t", partitions, of_distinct_keys(0, RECORDS_PER_MIB, 1024))

    def is_swept() -> bool:
        folders = {path.parent for path in trial.broker.directory.rglob("*-[1-9]*.seg")}
        backlog = sum(sum(trial.metric(node, "whittle_cleaner_backlog_bytes")) for node in trial.running())
        return len(folders) >= 3 * partitions or not backlog

    wait_for("the sweeps", is_swept, pause=0.5, limit=120)
    trial.stop(2)
    shutil.rmtree(trial.broker.directory / "data-3")
    wait_for("the node to be missed", lambda: replicas_in_sync(trial) == {2}, pause=0.5, limit=120)
    started = time.monotonic()
    with trial.timing(partitions * mebibytes * RECORDS_PER_MIB):
        trial.resume(2)
        wait_for("the wiped node", lambda: replicas_in_sync(trial) == {3}, pause=1, limit=240)
    trial.figures[IN_SYNC] = time.monotonic() - started


def wiped_node(trial: Trial) -> None:
    """a wiped node copies 200 partitions of 2 MiB"""
    copy_again(trial, trial.rig.scaled(200), round(2 * trial.factor), 160)


def slow_catch_up(trial: Trial) -> None:
    """the same with 50 partitions of 3 MiB at 1300 KiB/s"""
    # At that rate ten times as many would take ten minutes.
    rate = "1300KiB" if trial.factor == 1 else "32MiB"
    copy_again(trial, trial.sized(50), 3, 512, "--catch-up-rate", rate)


def short_deadline(trial: Trial) -> None:
    """a restarted follower, under max.compaction.lag.ms=1000 and 20 records a second"""
    each, sent = round(trial.factor), 0
    trial.start(512, nodes=3, shards=1)
    trial.must_create("t", 1, {"whittle.keep": 1, "max.compaction.lag.ms": 1000})
    trial.spread("t", 1, of_distinct_keys(0, RECORDS_PER_MIB, 1024))

    def write_until(count: int) -> None:
        def write() -> bool:
            nonlocal sent
            for _ in range(10):
                trial.spread("t", 1, of_one_key(each))
                time.sleep(1 / 20)
            sent += 10 * each
            return replicas_in_sync(trial) == {count}

        wait_for(f"{count} replicas in sync", write, pause=0, limit=60)

    write_until(3)
    follower = (trial.leaders.get(("t", 0), 0) + 1) % 3
    with trial.timing(1):
        sent = 0
        trial.stop(follower)
        for _ in range(5):
            write_until(2)
        started = time.monotonic()
        trial.resume(follower)
        write_until(3)
    trial.figures[TIME] /= sent
    trial.figures[IN_SYNC] = time.monotonic() - started
