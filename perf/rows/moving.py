"""Backups and mirrors, of 2 GB in 16 partitions."""

import os
import shutil
import subprocess
import time

from kit.brokers import Broker
from kit.process import Word, expect, wait_for
from kit.results import Figures, Samples, Target
from kit.rig import KAFKA, Rig, say

from .keep import RSS
from .row import row

RECORDS = 2_000_000
MIRROR_MAKER = "MirrorMaker 2"


def copy(rig: Rig, *arguments: Word) -> Figures:
    """Runs a command that goes through all the records."""
    started = time.monotonic()
    with subprocess.Popen([str(word) for word in (rig.binary, *arguments)], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    expect(status == 0, f"whittle {arguments[0]} failed")
    return {"MB/s": rig.scaled(RECORDS) * 1024 / 1e6 / (time.monotonic() - started), RSS: usage.ru_maxrss / 1024}


@row(Target("MB/s", "consumer", at_least=0.7, subject="backup"))
def backup(rig: Rig) -> Samples:
    """a first backup to the broker's own disk, beside a consumer that drains the topic"""
    directory = rig.scratch / "backup"
    with rig.whittle(memory="512MiB") as whittle, whittle.topic() as topic:
        whittle.bench(topic, "throughput", "--records", rig.scaled(RECORDS))

        def back_up() -> Figures:
            figures = copy(rig, "backup", "--to", directory, "-b", whittle.bootstrap)
            shutil.rmtree(directory)
            os.sync()
            return figures

        def drain() -> Figures:
            return {"MB/s": whittle.read(topic)["consume"]["megabytes_per_second"]}

        return rig.alternate({"backup": back_up, "consumer": drain})


def mirror_maker(rig: Rig, source: Broker, topic: str, target: Broker) -> Figures:
    """Timed from the first record that arrives, since it takes long to start."""
    properties = {
        "clusters": "old,new",
        "old.bootstrap.servers": source.bootstrap,
        "new.bootstrap.servers": target.bootstrap,
        "old->new.enabled": "true",
        "old->new.topics": topic,
        "tasks.max": os.cpu_count(),
        "replication.factor": 1,
        "emit.checkpoints.enabled": "false",
        "emit.heartbeats.enabled": "false",
        **{f"{name}.topic.replication.factor": 1 for name in ("checkpoints", "heartbeats", "offset-syncs")},
        **{f"{name}.storage.replication.factor": 1 for name in ("config", "offset", "status")},
    }
    file = rig.scratch / "mirror-maker.properties"
    file.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
    main = "org.apache.kafka.connect.mirror.MirrorMaker"
    command = ["java", "-Xmx2G", "-cp", f"{rig.kafka_home}/libs/*", main, str(file), "--clusters", "new"]
    name, records = f"old.{topic}", rig.scaled(RECORDS)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for("the copy", lambda: name in (it["name"] for it in target.topic_command("list")), 0.5, 120)
            wait_for("a first record", lambda: target.total(name, "log_end") > 0, 0.1, 120)
            left, started = records - target.total(name, "log_end"), time.monotonic()
            wait_for("the last record", lambda: target.total(name, "log_end") >= records, pause=0.2)
            return {"MB/s": left * 1024 / 1e6 / (time.monotonic() - started)}
        finally:
            process.kill()


@row(Target("MB/s", MIRROR_MAKER, at_least=1, subject="mirror"), Target(RSS, at_most=256, subject="mirror"))
def mirror(rig: Rig) -> Samples:
    """a mirror from Kafka, with the reading back that verifies it, beside MirrorMaker 2"""
    kafka = rig.kafka().get(KAFKA)
    if kafka is None:
        say("  it needs Kafka, so this row is skipped.")
        return {}
    with kafka.topic() as topic:
        kafka.bench(topic, "throughput", "--records", rig.scaled(RECORDS))
        os.sync()

        def measure() -> Figures:
            with rig.whittle() as whittle:
                return copy(rig, "mirror", "--from", kafka.bootstrap, "-t", topic, "-b", whittle.bootstrap)

        def peer() -> Figures:
            with rig.whittle() as whittle:
                return mirror_maker(rig, kafka, topic, whittle)

        return rig.alternate({"mirror": measure, MIRROR_MAKER: peer})
