"""Keep rules and the key index, with 100-byte records in --memory 256MiB."""

import time
from contextlib import ExitStack
from functools import partial

from kit.brokers import Broker
from kit.process import Word, disk_bytes, expect, wait_for
from kit.results import Figures, Samples, Target
from kit.rig import Rig

from .row import row

MEMORY = "256MiB"
SURVIVORS = 1000
RATE = "1,000 records/s"
RSS = "peak RSS MiB"


def produce(broker: Broker, topic: str, records: int, *flags: Word) -> Figures:
    report = broker.bench(topic, "small-records", "--records", records, *flags)
    rate = report["produce"]["records_per_second"] / 1e3
    return {RATE: rate, RSS: broker.nodes[0].peak_rss_mib()}


def expect_live(broker: Broker, topic: str, count: int) -> None:
    live = broker.total(topic, "live_records")
    expect(live == count, f"{live} records are live, and {count} should be")


def distinct_keys(broker: Broker, topic: str, keys: int) -> Figures:
    figures = produce(broker, topic, keys, "--keys", keys)
    expect_live(broker, topic, keys)
    return figures


def flood_of(broker: Broker, topic: str, records: int) -> Figures:
    """Each key comes in one long run, so the survivors are spread evenly through the log."""
    run = records // SURVIVORS
    figures = produce(broker, topic, run * SURVIVORS, "--keys", SURVIVORS, "--key-repeat", run)
    expect_live(broker, topic, SURVIVORS)
    return figures


@row(
    Target(RATE, "plain", at_least=0.6, subject="first"),
    Target(RSS, at_most=256, subject="first"),
    Target("seconds to serve after kill -9", at_most=5, subject="first"),
)
def first(rig: Rig) -> Samples:
    """10 million distinct keys under whittle.keep=first, then kill -9 and duplicates"""
    keys = rig.scaled(10_000_000)

    def plain() -> Figures:
        with rig.whittle(memory=MEMORY) as whittle, whittle.topic() as topic:
            return distinct_keys(whittle, topic, keys)

    def ruled() -> Figures:
        with rig.whittle(memory=MEMORY) as whittle, whittle.topic("whittle.keep=first") as topic:
            figures = distinct_keys(whittle, topic, keys)
            whittle.nodes[0].kill()
            # The probe's records have no key, so they stay.
            figures["seconds to serve after kill -9"] = whittle.restart(topic)
            again: list[Word] = ["--keys", keys, "--key-distributor", "random"]
            duplicates = produce(whittle, topic, max(1, keys // 100), *again)
            expect_live(whittle, topic, keys + 16)
            return {**figures, "1,000 random duplicates/s": duplicates[RATE]}

    return rig.alternate({"plain": plain, "first": ruled})


@row(Target(RATE, "plain", at_least=0.5, subject="keep=2"))
def last_two(rig: Rig) -> Samples:
    """whittle.keep=2 on 100,000 busy keys, and the disk that it takes"""

    def measure(*configs: str) -> Figures:
        flags: list[Word] = ["--keys", 100_000, "--warm-up", "1s"]
        with rig.whittle(memory=MEMORY) as whittle, whittle.topic(*configs) as topic:
            sizes = []
            with whittle.bench_meanwhile(topic, "small-records", *flags) as report:
                for _ in range(10):
                    time.sleep(0.1 + rig.seconds * (0.4 if configs else 0.1))
                    sizes.append(disk_bytes(whittle.directory) / 1e6)
        figures = {RATE: report["produce"]["records_per_second"] / 1e3}
        if configs:
            figures["MB written"] = report["acknowledged"] * 125 / 1e6
            figures["most MB on disk, first half"] = max(sizes[:5])
            figures["most MB on disk, second half"] = max(sizes[5:])
        return figures

    return rig.alternate({"plain": measure, "keep=2": partial(measure, "whittle.keep=2")})


@row(Target("ms to read", "never flooded", at_most=3, subject="swept"))
def flood(rig: Rig) -> Samples:
    """a new consumer, after 10 million records that leave 1,000 survivors"""
    held = ("whittle.keep=1", "min.cleanable.dirty.ratio=1")
    with rig.whittle(memory=MEMORY) as whittle, ExitStack() as stack:

        def flooded(records: int, *configs: str) -> str:
            topic = stack.enter_context(whittle.topic(*configs))
            flood_of(whittle, topic, records)
            return topic

        def read(topic: str) -> Figures:
            reports = [whittle.read(topic) for _ in range(9)]
            for report in reports:
                received = report["check"]["received"]
                expect(received == SURVIVORS, f"a new consumer was sent {received} records")
            seconds = sorted(report["consume"]["seconds"] for report in reports)
            size = whittle.total(topic, "size_bytes") / 1e6
            return {"ms to read": seconds[4] * 1e3, "MB stored": size}

        calm, unswept = flooded(SURVIVORS, *held), flooded(rig.scaled(10_000_000), *held)
        swept = flooded(rig.scaled(10_000_000), "whittle.keep=1", "min.cleanable.dirty.ratio=0.01")
        wait_for("the sweep", lambda: whittle.total(swept, "backlog_bytes") == 0, pause=0.2)
        topics = {"never flooded": calm, "unswept": unswept, "swept": swept}
        return rig.alternate({name: partial(read, topic) for name, topic in topics.items()})


@row(
    Target(RATE, "10M keys", at_least=0.6, subject="100M keys"),
    Target(RATE, "10M flood", at_least=0.5, subject="100M flood"),
    Target(RSS, at_most=256, subject="100M keys"),
    Target(RSS, at_most=256, subject="100M flood"),
)
def tenfold(rig: Rig) -> Samples:
    """ten times the keys under first, and ten times the flood"""

    def measure(rule: str, millions: int) -> Figures:
        load = distinct_keys if rule == "first" else flood_of
        with rig.whittle(memory=MEMORY) as whittle, whittle.topic(f"whittle.keep={rule}") as topic:
            return load(whittle, topic, rig.scaled(millions * 1_000_000))

    rig.need_disk(20)
    contenders = {
        f"{millions}M {kind}": partial(measure, rule, millions)
        for kind, rule in (("keys", "first"), ("flood", "1"))
        for millions in (10, 100)
    }
    return rig.alternate(contenders, rounds=1)
