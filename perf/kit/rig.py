"""What a row is given: brokers, the disk, and a way to run contenders in alternation."""

import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from .brokers import Broker, Report, start_kafka, start_whittle
from .process import Failure, Word, expect, output
from .results import Figures, Samples

WHITTLE = "whittle"
KAFKA = "Kafka"
FLUSHING = "flushing Kafka"
FLOOR = "floor"


@dataclass
class Rig:
    binary: Path
    scratch: Path
    results: Path
    kafka_home: Path | None
    rounds: int
    seconds: float
    # The share of each row's stated volume that is used.
    scale: float
    # Those that the row `bounded` runs, or none for all.
    loads: list[str]
    kafkas: dict[int, Broker] = field(default_factory=dict)

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def timed(self, factor: float = 1, warm_up: float = 1) -> list[Word]:
        """The flags of a run that is measured for some multiple of `seconds`."""
        duration = f"{self.seconds * factor * 1000:.0f}ms"
        return ["--duration", duration, "--warm-up", f"{warm_up * 1000:.0f}ms"]

    def need_disk(self, gigabytes: float) -> None:
        free = shutil.disk_usage(self.scratch).free / 1e9
        needed = gigabytes * self.scale + 2
        expect(free > needed, f"it needs {needed:.0f} GB in {self.scratch}, which has {free:.0f}")

    @contextmanager
    def whittle(self, nodes: int = 1, memory: str = "1GiB", *flags: Word) -> Iterator[Broker]:
        broker = start_whittle(self.binary, self.scratch / "whittle", nodes, memory, *flags)
        try:
            for node in broker.nodes:
                node.await_port()
            yield broker
        finally:
            broker.stop()

    def kafka(self, nodes: int = 1) -> dict[str, Broker]:
        """Kafka by default and flushing, if there is a KAFKA_HOME. It stays up between rows."""
        if self.kafka_home is None:
            return {}
        if nodes not in self.kafkas:
            self.stop_kafka()
            say("  starting Kafka and warming it up")
            broker = start_kafka(self.binary, self.scratch / "kafka", nodes, self.kafka_home)
            self.kafkas[nodes] = broker
            for node in broker.nodes:
                node.await_port()
            # The JVM compiles what is hot: large batches, then many small requests.
            with broker.topic() as topic:
                broker.bench(topic, None, "--records", self.scaled(2_000_000 // nodes))
                broker.bench(topic, "latency", *self.timed(2, warm_up=0))
        default = self.kafkas[nodes]
        return {KAFKA: default, FLUSHING: default.with_configs("flush.messages=1")}

    def stop_kafka(self) -> None:
        while self.kafkas:
            self.kafkas.popitem()[1].stop()

    def alternate(self, contenders: Mapping[str, Callable[[], Figures]], rounds: int | None = None) -> Samples:
        """Runs each contender once a round, so that a slow minute of the machine hits them all."""
        samples: Samples = {}
        for _ in range(min(rounds or self.rounds, self.rounds)):
            for name, measure in contenders.items():
                figures = measure()
                say(f"  {name}: " + ", ".join(f"{k} {v:.4g}" for k, v in figures.items()))
                for figure, value in figures.items():
                    samples.setdefault(figure, {}).setdefault(name, []).append(value)
        return samples

    def fio_random_read(self) -> Report:
        """The statistics of direct reads of 4 KiB, one at a time."""
        expect(shutil.which("fio") is not None, "fio is not installed")
        directory = self.scratch / "fio"
        directory.mkdir()
        command = ["fio", "--name=perf", f"--directory={directory}", "--output-format=json"]
        command += ["--direct=1", "--ramp_time=1", f"--runtime={self.seconds * 1000:.0f}ms", "--group_reporting"]
        try:
            text = output([*command, "--rw=randread", "--bs=4k", "--size=512M"])
        finally:
            shutil.rmtree(directory)
            os.sync()
        statistics: Report = json.loads(text[text.index("{") :])["jobs"][0]["read"]
        return statistics

    def plot(self, name: str, title: str, reports: Mapping[str, list[Report]]) -> None:
        """Draws the end-to-end latency of each contender's round with the median p99."""
        files = []
        for index, (contender, rounds) in enumerate(reports.items()):
            ordered = sorted(rounds, key=lambda report: report["consume"]["latency_ms"]["p99"])
            files.append(self.scratch / f"plot-{index}.json")
            report = {**ordered[len(ordered) // 2], "name": contender, "produce": None}
            files[-1].write_text(json.dumps(report))
        svg = self.results / f"{name}.svg"
        output([self.binary, "bench", "--svg", svg, "--name", title, "--plot", *files])


def each(brokers: Mapping[str, Broker], measure: Callable[[Broker], Figures]) -> dict[str, Callable[[], Figures]]:
    return {name: partial(measure, broker) for name, broker in brokers.items()}


def rdkafka_megabytes_per_second(tool: str, broker: Broker, topic: str, records: int) -> float:
    command: list[Word] = [tool, "-P", "-b", broker.bootstrap, "-t", topic, "-s", 1024]
    # The library's default. With the tool's own, of a second, it writes to one partition at a time.
    command += ["-c", records, "-a", -1, "-q", "-X", "linger.ms=5"]
    text = output(command)
    found = re.findall(r"(\d+) delivered \(offset -?\d+, 0 failed\) in (\d+)ms", text)
    if not found or int(found[-1][0]) != records:
        raise Failure(f"rdkafka_performance did not deliver every record:\n{text}")
    return records * 1024 / int(found[-1][1]) / 1e3


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
