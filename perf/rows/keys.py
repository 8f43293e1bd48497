"""Conditions, times to live, and requests about one key."""

import http.client
import json
import random
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import quantiles
from typing import Any

from kit.brokers import Broker
from kit.process import Word, expect, free_ports, output, wait_for
from kit.results import Figures, Samples, Target
from kit.rig import Rig

from .background import idle_percent
from .keep import MEMORY, RATE, RSS, expect_live, produce
from .row import row

RECORDS_PER_KEY = 50
READ = "median random read"
LONGEST_TTL_SECONDS = 10
LATE = "seconds from the last deadline until nothing is served"
IDLE = "% of a core, idle with a million pending"
REWRITTEN = "segments rewritten or removed"


class Keys:
    """The HTTP API, over one connection."""

    def __init__(self, port: int) -> None:
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=1800)

    def ask(self, method: str, topic: str, key: str, body: object = None) -> Any:
        text = None if body is None else json.dumps(body)
        self.connection.request(method, f"/v1/topics/{topic}/keys/{key}", text, {"Content-Type": "application/json"})
        answer = self.connection.getresponse()
        content = answer.read()
        expect(answer.status in (200, 201), f"{method} gave {answer.status}: {content!r}")
        return json.loads(content)

    def close(self) -> None:
        self.connection.close()


@contextmanager
def with_http(rig: Rig, memory: str) -> Iterator[tuple[Broker, int]]:
    [port] = free_ports(1)
    with rig.whittle(1, memory, "--http-listen", f"127.0.0.1:{port}") as whittle:
        yield whittle, port


@row(Target(RATE, "plain", at_least=0.5, subject="conditional"))
def conditions(rig: Rig) -> Samples:
    """a key condition on each of 10 million records, of 100,000 keys"""
    records = rig.scaled(10_000_000)

    def measure(*flags: Word) -> Figures:
        with rig.whittle(memory=MEMORY) as whittle, whittle.topic() as topic:
            figures = produce(whittle, topic, records, "--keys", 100_000, *flags)
            expect_live(whittle, topic, records)
            return figures

    return rig.alternate({"plain": measure, "conditional": partial(measure, "--expect")})


@row(Target(RATE, "plain", at_least=0.8, subject="conditional"))
def writers(rig: Rig) -> Samples:
    """1,000 writers with a key each, who send one record at a time"""
    alone: list[Word] = ["--producers", 1000, "--keys", 1000, "--in-flight", 1, "--request-size", 1]

    def measure(*flags: Word) -> Figures:
        with rig.whittle() as whittle, whittle.topic() as topic:
            report = whittle.bench(topic, "small-records", *rig.timed(), *alone, *flags)
        return {RATE: report["produce"]["records_per_second"] / 1e3}

    return rig.alternate({"plain": measure, "conditional": partial(measure, "--expect")})


@row(
    Target(RATE, "plain", at_least=0.7, subject="expiring"),
    Target(RSS, at_most=256, subject="expiring"),
    Target(LATE, at_most=1, subject="expiring"),
    Target(IDLE, at_most=2, subject="pending"),
)
def ttl(rig: Rig) -> Samples:
    """10 million records that each live for 1 to 10 s, and a million that wait for hours"""
    records = rig.scaled(10_000_000)

    def plain() -> Figures:
        with rig.whittle(memory=MEMORY) as whittle, whittle.topic() as topic:
            return produce(whittle, topic, records)

    def expiring() -> Figures:
        with rig.whittle(memory=MEMORY) as whittle, whittle.topic() as topic:
            figures = produce(whittle, topic, records, "--ttl", f"1s..{LONGEST_TTL_SECONDS}s")
            deadline = time.monotonic() + LONGEST_TTL_SECONDS
            time.sleep(LONGEST_TTL_SECONDS - 1)
            read: list[Word] = [rig.binary, "consume", topic, "--count", 1, "--json", "-b", whittle.bootstrap]
            wait_for("the last expiry", lambda: not output(read))
            return {**figures, LATE: time.monotonic() - deadline, RSS: whittle.nodes[0].peak_rss_mib()}

    def pending() -> Figures:
        with rig.whittle(memory=MEMORY) as whittle, whittle.topic() as topic:
            produce(whittle, topic, rig.scaled(1_000_000), "--ttl", "1h..24h")
            return {IDLE: idle_percent(rig, whittle)}

    return {**rig.alternate({"plain": plain, "expiring": expiring}), **rig.alternate({"pending": pending}, rounds=1)}


@row(
    Target("p99 ms", READ, at_most=60, subject="10M"),
    Target("p99 ms", "10M", at_most=2, subject="100M"),
)
def get(rig: Rig) -> Samples:
    """GET of keys whose 50 records are spread over 10 million, and over 100 million, beside random 4 KiB reads"""

    def disk() -> Figures:
        # The target counts reads, so each figure is that of a typical one.
        typical_ms = rig.fio_random_read()["clat_ns"]["percentile"]["50.000000"] / 1e6
        return {"p50 ms": typical_ms, "p99 ms": typical_ms}

    def measure(millions: int) -> Figures:
        count = rig.scaled(millions * 1_000_000) // RECORDS_PER_KEY
        with with_http(rig, MEMORY) as (whittle, port), whittle.topic() as topic:
            produce(whittle, topic, count * RECORDS_PER_KEY, "--keys", count)
            with closing(Keys(port)) as keys:
                started, times_ms = time.monotonic(), []
                keys.ask("GET", topic, f"{0:016x}?timeout=30m")
                indexing = time.monotonic() - started
                for key in random.sample(range(count), min(count, 300)):
                    started = time.monotonic()
                    page = keys.ask("GET", topic, f"{key:016x}")
                    times_ms.append((time.monotonic() - started) * 1e3)
                    expect(len(page["records"]) == RECORDS_PER_KEY, "a key lacks records")
        percentiles = quantiles(times_ms, n=100)
        return {"p50 ms": percentiles[49], "p99 ms": percentiles[98], "seconds for the first": indexing}

    rig.need_disk(18)
    return rig.alternate({READ: disk, "10M": partial(measure, 10), "100M": partial(measure, 100)}, rounds=1)


@row(Target(REWRITTEN, "holding them", at_most=1))
def erase(rig: Rig) -> Samples:
    """forget --erase of 100 records, in 4 places of a topic of 10 GB"""
    secret = "a value to be erased"
    rig.need_disk(11)
    with with_http(rig, "1GiB") as (whittle, port), whittle.topic(partitions=4) as topic:
        for _ in range(4):
            with closing(Keys(port)) as keys:
                keys.ask("POST", topic, "someone?partition=1&timeout=30m", {"records": [{"value": secret}] * 25})
            whittle.bench(topic, "throughput", "--records", rig.scaled(2_500_000))

        def segments() -> set[str]:
            return {str(path) for path in whittle.directory.rglob("*.seg")}

        def holding(files: set[str]) -> set[str]:
            return {name for name in files if secret.encode() in Path(name).read_bytes()}

        before = segments()
        holders, started = holding(before), time.monotonic()
        with closing(Keys(port)) as keys:
            receipt = keys.ask("DELETE", topic, "someone?erase=true&timeout=30m")
        seconds, after = time.monotonic() - started, segments()
        expect(receipt["ended_records"] == 100, f"{receipt['ended_records']} records ended")
        expect(not holding(after - before | after & holders), "a segment still holds them")
    counts = {"whittle": len(before - after), "holding them": len(holders), "in all": len(before)}
    return {REWRITTEN: {name: [count] for name, count in counts.items()}, "seconds": {"whittle": [seconds]}}
