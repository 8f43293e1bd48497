"""Backups and mirrors, of 2 GB in 16 partitions."""

import os
import shutil
import subprocess
import time

from kit.process import Word, expect
from kit.results import Figures, Samples, Target
from kit.rig import KAFKA, Rig, say

from .keep import RSS
from .row import row

RECORDS = 2_000_000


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


@row(Target(RSS, at_most=256, subject="mirror"))
def mirror(rig: Rig) -> Samples:
    """a mirror from Kafka, with the reading back that verifies it"""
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

        return rig.alternate({"mirror": measure})
