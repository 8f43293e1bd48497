"""The distribution of Apache Kafka at KAFKA_HOME, and a broker of it on loopback."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from broker import PORTS, eventually, is_free, run

HOME = Path(os.environ.get("KAFKA_HOME", ""))
JAVA = ["java", "-XX:TieredStopAtLevel=1", "-cp", f"{HOME}/libs/*"]

needs_kafka = pytest.mark.skipif("KAFKA_HOME" not in os.environ, reason="set KAFKA_HOME")


@contextmanager
def apache_kafka(home: Path) -> Iterator[str]:
    """Gives its address."""
    home.mkdir()
    port, controller = next(PORTS), next(PORTS)
    properties = {
        "process.roles": "broker,controller",
        "node.id": 1,
        "controller.quorum.voters": f"1@127.0.0.1:{controller}",
        "controller.listener.names": "CONTROLLER",
        "listeners": f"PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller}",
        "log.dirs": home / "data",
        "offsets.topic.replication.factor": 1,
        "offsets.topic.num.partitions": 1,
        "transaction.state.log.replication.factor": 1,
        "transaction.state.log.min.isr": 1,
        "transaction.state.log.num.partitions": 1,
        "group.initial.rebalance.delay.ms": 0,
        "log.cleaner.backoff.ms": 100,
    }
    file = home / "server.properties"
    file.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
    run(HOME / "bin/kafka-storage.sh", "format", "--cluster-id", "YS1zb3VyY2UtdG8tY29weQ", "-c", file)
    with (home / "log").open("wb") as log:
        process = subprocess.Popen([HOME / "bin/kafka-server-start.sh", file], stdout=log, stderr=log)
    try:
        eventually(lambda: not is_free(port), "Kafka listens", 120)
        yield f"127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()
