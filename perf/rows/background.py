"""Work beside the produce path: cleaning, catching up, idling and recovering."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from kit.brokers import Broker
from kit.process import Word, disk_bytes, expect, wait_for
from kit.results import Figures, Samples, Target
from kit.rig import FLUSHING, KAFKA, WHITTLE, Rig, each

from .row import row
from .speed import LINGER

DISTURBANCES = ("draining", "compacting", "deleting")


def fill_with_keys(broker: Broker, topic: str, records: int) -> None:
    """Draws each key at random from half as many as there are records."""
    keys: list[Word] = ["--keys", max(1, records // 2), "--key-distributor", "random"]
    broker.bench(topic, "throughput", "--records", records, *keys)
    broker.seal(topic)


def idle_percent(rig: Rig, broker: Broker) -> float:
    """Of one core, for the busiest node."""
    before = [node.cpu_seconds() for node in broker.nodes]
    time.sleep(2 * rig.seconds)
    used = max(node.cpu_seconds() - then for node, then in zip(broker.nodes, before, strict=True))
    return 100 * used / (2 * rig.seconds)


@row(*(Target("p99 ms", "undisturbed", at_most=1.4, subject=name) for name in DISTURBANCES))
def disturbed(rig: Rig) -> Samples:
    """acknowledgements at 10,000 a second while 1 GB is read from disk, compacted and deleted"""
    with rig.whittle(memory="512MiB") as whittle, ExitStack() as topics:
        bulk = ""

        def probe(disturb: Callable[[], object]) -> Figures:
            flags: list[Word] = ["--subscriptions", 0, "--warm-up", "500ms", "--linger", LINGER]
            with whittle.topic() as topic:
                with whittle.bench_meanwhile(topic, "latency", *flags) as report:
                    time.sleep(0.6)
                    started = time.monotonic()
                    disturb()
                    seconds = time.monotonic() - started
                latency = report["produce"]["latency_ms"]
            return {"p50 ms": latency["p50"], "p99 ms": latency["p99"], "seconds": seconds}

        def undisturbed() -> Figures:
            nonlocal bulk
            topics.close()
            bulk = topics.enter_context(whittle.topic(partitions=4))
            fill_with_keys(whittle, bulk, rig.scaled(1_000_000))
            return probe(lambda: time.sleep(rig.seconds))

        def delete() -> None:
            whittle.alter(bulk, "cleanup.policy=delete", "retention.ms=1")
            wait_for("retention", lambda: whittle.total(bulk, "size_bytes") < 1 << 20, pause=0.1)
            # Files leave the disk a little after they leave the log.
            time.sleep(1)

        return rig.alternate(
            {
                "undisturbed": undisturbed,
                "draining": partial(probe, lambda: whittle.read(bulk)),
                "compacting": partial(probe, lambda: whittle.compact(bulk)),
                "deleting": partial(probe, delete),
            }
        )


@row(Target("MB/s", KAFKA, at_least=1.5))
def compaction(rig: Rig) -> Samples:
    """compacting 2 GB of 1 million keys on 4 partitions"""
    records = rig.scaled(2_000_000)

    def measure(broker: Broker) -> Figures:
        with broker.topic(partitions=4) as topic:
            fill_with_keys(broker, topic, records)
            seconds = broker.compact(topic)
            left = broker.read(topic)["check"]["received"]
        # Two draws for each key reach 86.5% of the keys.
        expect(0.42 < left / records < 0.45, f"compaction left {left} of {records} records")
        return {"MB/s": records * 1024 / seconds / 1e6}

    rig.need_disk(5)
    with rig.whittle() as whittle:
        brokers = {WHITTLE: whittle, **rig.kafka()}
        brokers.pop(FLUSHING, None)
        return rig.alternate(each(brokers, measure))


@row(Target("peak RSS MiB", at_most=1024), Target("idle % of a core", at_most=2))
def partitions(rig: Rig) -> Samples:
    """5,000 partitions in --memory 1GiB: 1 GB written and read back, then idle"""

    def measure() -> Figures:
        with rig.whittle() as whittle:
            whittle.topic_command("create", "wide", "--partitions", rig.scaled(5000))
            flags: list[Word] = ["--batch-size", "32KiB", "--request-size", "4MiB"]
            whittle.bench("wide", None, "--records", rig.scaled(1_000_000), *flags)
            time.sleep(2 * rig.seconds)
            idle = idle_percent(rig, whittle)
            return {"peak RSS MiB": whittle.nodes[0].peak_rss_mib(), "idle % of a core": idle}

    return rig.alternate({WHITTLE: measure}, rounds=1)


@row(Target("seconds", KAFKA, at_most=0.15))
def restart(rig: Rig) -> Samples:
    """from start to serving all 16 partitions, after kill -9 with 10 GB stored"""
    rig.need_disk(24)
    with rig.whittle() as whittle, ExitStack() as stack:
        brokers = {WHITTLE: whittle, **rig.kafka()}
        brokers.pop(FLUSHING, None)
        for broker in brokers.values():
            broker.topic_command("create", "stored", "--partitions", 16)
            broker.bench("stored", "throughput", "--records", rig.scaled(9_500_000))
        stack.callback(rig.stop_kafka)

        def measure(broker: Broker) -> Figures:
            broker.bench("stored", "throughput", "--records", rig.scaled(300_000))
            broker.nodes[0].kill()
            return {
                "seconds": broker.restart("stored"),
                "GB stored": disk_bytes(broker.directory) / 1e9,
            }

        return rig.alternate(each(brokers, measure))
