from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from broker import Broker, run
from kafka_home import HOME


@pytest.fixture
def broker(tmp_path: Path) -> Iterator[Broker]:
    with Broker(tmp_path) as running:
        yield running


@pytest.fixture
def tool(broker: Broker) -> Callable[..., str]:
    """Runs one of Kafka's scripts against the broker."""

    def call(line: str, stdin: str = "") -> str:
        name, *arguments = line.split()
        return run(HOME / f"bin/kafka-{name}.sh", "--bootstrap-server", broker.address, *arguments, stdin=stdin)

    return call


@pytest.fixture(autouse=True)
def java_environment(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("LOG_DIR", str(tmp_path))
    # Otherwise each tool opens a JMX port.
    monkeypatch.setenv("KAFKA_JMX_OPTS", "-Dkafka.no.jmx=true")
    monkeypatch.setenv("KAFKA_JVM_PERFORMANCE_OPTS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")
