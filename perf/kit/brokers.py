"""whittle and Apache Kafka on loopback, driven through `whittle topic` and `whittle bench`."""

import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .process import Server, Word, disk_bytes, expect, free_ports, output, wait_for

WORKLOADS = Path(__file__).resolve().parent.parent / "workloads"
Report = dict[str, Any]


class Broker:
    """One node or several, and the configs that every topic made through it gets."""

    def __init__(self, binary: Path, directory: Path, nodes: list[Server], *configs: str) -> None:
        self.binary = binary
        self.directory = directory
        self.nodes = nodes
        self.configs = configs
        self.bootstrap = ",".join(f"127.0.0.1:{node.port}" for node in nodes)

    def with_configs(self, *configs: str) -> "Broker":
        return type(self)(self.binary, self.directory, self.nodes, *configs)

    def topic_command(self, *words: Word) -> Any:
        command = [self.binary, "topic", *words, "--json", "-b", self.bootstrap]
        return json.loads(output([*command, "--timeout", "5m"]))

    @contextmanager
    def topic(self, *configs: str, partitions: int = 16) -> Iterator[str]:
        """A topic on every node, which is gone from the disk when the block ends."""
        name = f"perf-{time.monotonic_ns():x}"
        before = disk_bytes(self.directory)
        flags = [f"--config={config}" for config in (*self.configs, *configs)]
        self.topic_command("create", name, "-p", partitions, "-r", len(self.nodes), *flags)
        wait_for("the new topic", lambda: name in (t["name"] for t in self.topic_command("list")))
        yield name
        self.topic_command("delete", name, "--yes")
        # Deleting and writing back would otherwise slow whatever is measured next.
        wait_for("deletion", lambda: disk_bytes(self.directory) < before + (64 << 20), pause=0.2)
        wait_for("freeing", lambda: not any(node.holds_removed_segments() for node in self.nodes), pause=0.2)
        os.sync()

    def alter(self, topic: str, *configs: str) -> None:
        self.topic_command("alter", topic, "--yes", *(f"--config={config}" for config in configs))

    def total(self, topic: str, field: str) -> int:
        """The sum of one column of `whittle topic describe`."""
        return sum(row[field] for row in self.topic_command("describe", topic)["partitions"])

    def bench_command(self, topic: str, workload: str | None, *flags: Word) -> list[str]:
        file = [WORKLOADS / f"{workload}.yaml"] if workload else []
        words = [self.binary, "bench", *file, "-b", self.bootstrap, "-t", topic, *flags]
        return [str(word) for word in (*words, "--json", "--quiet", "--timeout", "5m")]

    def bench(self, topic: str, workload: str | None, *flags: Word) -> Report:
        report: Report = json.loads(output(self.bench_command(topic, workload, *flags)))
        return report

    @contextmanager
    def bench_meanwhile(self, topic: str, workload: str | None, *flags: Word) -> Iterator[Report]:
        """Runs a load for as long as the block does. The report is filled in when it ends."""
        command = self.bench_command(topic, workload, *flags, "--duration", "30m")
        report: Report = {}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as load:
            try:
                yield report
            except BaseException:
                load.kill()
                raise
            load.send_signal(signal.SIGINT)
            text = load.communicate()[0]
        expect(load.returncode == 0, f"{' '.join(command)} failed")
        report.update(json.loads(text))

    def read(self, topic: str) -> Report:
        return self.bench(topic, None, "--producers", 0)

    def cpu_seconds(self) -> float:
        return sum(node.cpu_seconds() for node in self.nodes)

    def restart(self, topic: str, partitions: int = 16) -> float:
        """Starts a killed node. Gives the seconds until each partition is written and read."""
        started = time.monotonic()
        self.nodes[0].start()
        self.nodes[0].await_port()
        self.bench(topic, None, "--records", partitions, "--batch-size", 1)
        return time.monotonic() - started

    def seal(self, topic: str) -> None:
        """Ends the active segments, which compaction leaves alone."""
        self.alter(topic, "segment.ms=1")
        # Kafka rolls a segment only when another record comes.
        self.bench(topic, None, "--records", 100, "--keys", 100, "--subscriptions", 0)
        time.sleep(1)
        self.alter(topic, "segment.ms=604800000")
        os.sync()

    def compact(self, topic: str) -> float:
        """Turns compaction on. Gives the seconds until superseded records have left the disk."""
        started = time.monotonic()
        self.alter(topic, "cleanup.policy=compact", "min.cleanable.dirty.ratio=0")
        wait_for("compaction", lambda: self.is_compacted(topic), pause=0.1)
        return time.monotonic() - started

    def is_compacted(self, topic: str) -> bool:
        rows = self.topic_command("describe", topic)["partitions"]
        return all(r["live_records"] < 0.5 * r["log_end"] and not r["backlog_bytes"] for r in rows)

    def stop(self) -> None:
        for node in self.nodes:
            node.kill()
        shutil.rmtree(self.directory)
        os.sync()


class Kafka(Broker):
    def is_compacted(self, topic: str) -> bool:
        rows = self.topic_command("describe", topic)["partitions"]
        checkpoint = self.directory / "data-1" / "cleaner-offset-checkpoint"
        lines = [line.split() for line in checkpoint.read_text().splitlines()]
        cleaned = {int(line[1]): int(line[2]) for line in lines if line[0] == topic}
        return all(cleaned.get(r["partition"], 0) > 0.95 * r["high_watermark"] for r in rows)


def start_whittle(binary: Path, directory: Path, count: int, memory: str, *flags: Word) -> Broker:
    directory.mkdir(parents=True)
    ports = free_ports(3 * count)
    peers = ",".join(f"{n + 1}@127.0.0.1:{ports[3 * n + 2]}" for n in range(count))
    nodes = []
    for n in range(count):
        port, admin, rpc = ports[3 * n : 3 * n + 3]
        command: list[Word] = [binary, "serve", "--data-dir", directory / f"data-{n + 1}"]
        command += ["--listen", f"127.0.0.1:{port}", "--admin-listen", f"127.0.0.1:{admin}"]
        command += ["--memory", memory, *flags]
        if count > 1:
            command += ["--node-id", n + 1, "--rpc-listen", f"127.0.0.1:{rpc}", "--peers", peers]
        nodes.append(Server(command, port, directory / f"log-{n + 1}"))
    return Broker(binary, directory, nodes)


def start_kafka(binary: Path, directory: Path, count: int, home: Path) -> Broker:
    directory.mkdir(parents=True)
    ports = free_ports(2 * count)
    voters = ",".join(f"{n + 1}@127.0.0.1:{ports[2 * n + 1]}" for n in range(count))
    # By default the scripts open a JMX port on every interface.
    env = {**os.environ, "KAFKA_JMX_OPTS": "-Dperf.jmx=off", "LOG_DIR": str(directory / "logs")}
    files = [directory / f"server-{n + 1}.properties" for n in range(count)]
    for n, file in enumerate(files):
        port, controller = ports[2 * n : 2 * n + 2]
        properties = {
            "process.roles": "broker,controller",
            "node.id": n + 1,
            "controller.quorum.voters": voters,
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller}",
            "log.dirs": directory / f"data-{n + 1}",
            "min.insync.replicas": count // 2 + 1,
            "offsets.topic.replication.factor": count,
            "transaction.state.log.replication.factor": count,
            "transaction.state.log.min.isr": count // 2 + 1,
            "share.coordinator.state.topic.replication.factor": count,
            "share.coordinator.state.topic.min.isr": count // 2 + 1,
            # These shorten waits that are no part of any measurement.
            "log.cleaner.backoff.ms": 100,
            "log.retention.check.interval.ms": 1000,
            "log.initial.task.delay.ms": 0,
            "log.segment.delete.delay.ms": 100,
        }
        file.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
        storage = home / "bin" / "kafka-storage.sh"
        output([storage, "format", "--cluster-id", "d2hpdHRsZS1wZXJmLXJ1bg", "-c", file], env)
    script = home / "bin" / "kafka-server-start.sh"
    nodes = [Server([script, file], ports[2 * n], directory / f"log-{n + 1}", env) for n, file in enumerate(files)]
    return Kafka(binary, directory, nodes)
