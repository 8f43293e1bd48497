"""Throughput, CPU and latency of one node."""

import os
import shutil
from collections.abc import Mapping
from functools import partial
from statistics import quantiles

from kit import floor
from kit.brokers import Broker, Report
from kit.process import Word, expect
from kit.results import Figures, Samples, Target
from kit.rig import FLOOR, FLUSHING, KAFKA, WHITTLE, Rig, each, rdkafka_megabytes_per_second, say

from .row import row

# As in the OpenMessaging Benchmark's drivers for Kafka.
LINGER = "1ms"


def produce_flat_out(rig: Rig, broker: Broker, *flags: Word) -> Figures:
    with broker.topic() as topic:
        report = broker.bench(topic, "throughput", *rig.timed(), *flags)
    return {"MB/s": report["produce"]["megabytes_per_second"]}


def end_to_end(rig: Rig, name: str, brokers: Mapping[str, Broker], rate: int, linger: str = LINGER) -> Samples:
    reports: dict[str, list[Report]] = {contender: [] for contender in brokers}

    def measure(contender: str) -> Figures:
        broker = brokers[contender]
        with broker.topic() as topic:
            report = broker.bench(topic, "latency", *rig.timed(1.5), "--rate", rate, "--linger", linger)
        reports[contender].append(report)
        latency = report["consume"]["latency_ms"]
        return {"p50 ms": latency["p50"], "p99 ms": latency["p99"], "p99.9 ms": latency["p99_9"]}

    samples = rig.alternate({contender: partial(measure, contender) for contender in brokers})
    rig.plot(name, f"End to end at {rate:,} records a second", reports)
    return samples


@row(
    Target("MB/s", FLOOR, at_least=0.9),
    Target("MB/s", FLUSHING, at_least=1.5),
    Target("MB/s", KAFKA, at_least=1),
)
def throughput(rig: Rig) -> Samples:
    """1 KiB records on 16 partitions, as fast as they are taken"""

    def disk() -> Figures:
        return {"MB/s": floor.megabytes_per_second(rig.scratch, rig.seconds)}

    rig.need_disk(18)
    with rig.whittle() as whittle:
        brokers = {WHITTLE: whittle, **rig.kafka()}
        return rig.alternate({FLOOR: disk, **each(brokers, partial(produce_flat_out, rig))})


@row(Target("MB/s", KAFKA, at_least=1.25))
def sustained(rig: Rig) -> Samples:
    """the same for 30 GB, while retention.bytes keeps 256 MiB of each partition"""

    def measure(broker: Broker) -> Figures:
        with broker.topic(f"retention.bytes={256 << 20}", f"segment.bytes={128 << 20}") as topic:
            report = broker.bench(topic, "throughput", "--records", rig.scaled(30_000_000))
        return {"MB/s": report["produce"]["megabytes_per_second"]}

    rig.need_disk(12)
    with rig.whittle() as whittle:
        brokers = {WHITTLE: whittle, **rig.kafka()}
        brokers.pop(FLUSHING, None)
        return rig.alternate(each(brokers, measure), rounds=1)


@row(Target("MB/s", FLUSHING, at_least=1.5), Target("MB/s", KAFKA, at_least=1))
def rdkafka(rig: Rig) -> Samples:
    """the same, loaded by librdkafka's rdkafka_performance from PATH"""
    tool = shutil.which("rdkafka_performance")
    if tool is None:
        say("  rdkafka_performance is not on PATH, so this row is skipped.")
        return {}

    def measure(broker: Broker) -> Figures:
        with broker.topic() as topic:
            rate = rdkafka_megabytes_per_second(tool, broker, topic, rig.scaled(1_000_000))
        return {"MB/s": rate}

    with rig.whittle() as whittle:
        return rig.alternate(each({WHITTLE: whittle, **rig.kafka()}, measure))


@row(
    Target("CPU s per GB produced", KAFKA, at_most=0.35),
    Target("CPU s per GB consumed", KAFKA, at_most=1.5),
)
def cpu(rig: Rig) -> Samples:
    """the broker's CPU time to take 1.5 GB, and then to serve it"""
    records = rig.scaled(1_500_000)
    gigabytes = records * 1024 / 1e9

    def measure(broker: Broker) -> Figures:
        with broker.topic() as topic:
            start = broker.cpu_seconds()
            broker.bench(topic, "throughput", "--records", records)
            produced = broker.cpu_seconds()
            os.sync()
            synced = broker.cpu_seconds()
            received = broker.read(topic)["check"]["received"]
            consumed = broker.cpu_seconds()
        expect(received == records, f"{received} of {records} records came back")
        return {
            "CPU s per GB produced": (produced - start) / gigabytes,
            "CPU s per GB consumed": (consumed - synced) / gigabytes,
        }

    with rig.whittle() as whittle:
        brokers = {WHITTLE: whittle, **rig.kafka()}
        brokers.pop(FLUSHING, None)
        return rig.alternate(each(brokers, measure))


@row(Target("p99 ms", FLOOR, at_most=1.4), Target("p99 ms", FLUSHING, at_most=0.6))
def acknowledgement(rig: Rig) -> Samples:
    """one record at a time, beside the floor with one block at a time"""

    def disk() -> Figures:
        percentiles = quantiles(floor.waits_ms(rig.scratch, 0.6 * rig.seconds), n=100)
        return {"p50 ms": percentiles[49], "p99 ms": percentiles[98]}

    def measure(broker: Broker) -> Figures:
        alone: list[Word] = ["--in-flight", 1, "--request-size", 1, "--subscriptions", 0]
        with broker.topic(partitions=1) as topic:
            latency = broker.bench(topic, None, *rig.timed(0.6), *alone)["produce"]["latency_ms"]
        return {"p50 ms": latency["p50"], "p99 ms": latency["p99"]}

    with rig.whittle() as whittle:
        return rig.alternate({FLOOR: disk, **each({WHITTLE: whittle, **rig.kafka()}, measure)})


@row(Target("p99 ms", FLUSHING, at_most=0.4), Target("p99.9 ms", FLUSHING, at_most=0.5))
def latency(rig: Rig) -> Samples:
    """end to end at 10,000 records a second"""
    with rig.whittle() as whittle:
        return end_to_end(rig, "latency", {WHITTLE: whittle, **rig.kafka()}, 10_000)


@row(Target("p99 ms", FLUSHING, at_most=0.5), Target("p99.9 ms", FLUSHING, at_most=0.5))
def unbatched(rig: Rig) -> Samples:
    """the same, with each record sent as soon as it is due"""
    with rig.whittle() as whittle:
        return end_to_end(rig, "unbatched", {WHITTLE: whittle, **rig.kafka()}, 10_000, linger="0ms")


@row(Target("MB/s", FLUSHING, at_least=2))
def many_producers(rig: Rig) -> Samples:
    """100 producers, keyed, on 288 partitions, with about one record in a batch"""

    def measure(broker: Broker) -> Figures:
        with broker.topic(partitions=288) as topic:
            flags = [*rig.timed(warm_up=2), "--request-size", "16KiB"]
            report = broker.bench(topic, "many-producers", *flags)
        return {"MB/s": report["produce"]["megabytes_per_second"]}

    with rig.whittle() as whittle:
        return rig.alternate(each({WHITTLE: whittle, **rig.kafka()}, measure))


@row(Target("MB/s", "without", at_least=0.92, subject="with"))
def markers(rig: Rig) -> Samples:
    """throughput with a purge marker in every batch, and without"""
    with rig.whittle() as whittle:
        plain = partial(produce_flat_out, rig, whittle)
        marked = partial(plain, "--marker", "whittle.purge.before=self")
        return rig.alternate({"with": marked, "without": plain})


@row(Target("CPU s per GB", "2 shards", at_most=1.5, subject="32 shards"))
def shards(rig: Rig) -> Samples:
    """the CPU that 2 GB from 32 producers to 64 partitions take on 2, 8 and 32 shards, and shard 0's part in it"""
    records = rig.scaled(2_000_000)

    def measure(count: int) -> Figures:
        def cpu_seconds() -> list[float]:
            return [whittle.nodes[0].thread_cpu_seconds(f"shard-{n}") for n in range(count)]

        with rig.whittle(1, "2GiB", "--shards", count) as whittle, whittle.topic(partitions=64) as topic:
            load: list[Word] = ["--records", records, "--producers", 32]
            whittle.bench(topic, "throughput", *load)
            start, before = whittle.cpu_seconds(), cpu_seconds()
            whittle.bench(topic, "throughput", *load)
            used = [now - then for now, then in zip(cpu_seconds(), before, strict=True)]
            return {
                "CPU s per GB": (whittle.cpu_seconds() - start) / (records * 1024 / 1e9),
                "shard 0 over the mean": used[0] * count / sum(used),
            }

    return rig.alternate({f"{count} shards": partial(measure, count) for count in (2, 8, 32)}, rounds=1)
