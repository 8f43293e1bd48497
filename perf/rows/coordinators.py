"""Groups, queues and transactions, under the Java client from KAFKA_HOME."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from kit.brokers import Broker
from kit.process import Word, output
from kit.results import Figures, Samples, Target
from kit.rig import FLUSHING, KAFKA, WHITTLE, Rig, say

from .row import row

PROGRAMS = Path(__file__).resolve().parent.parent / "java"
SETTLED = "seconds until settled"
NEEDLESS = "partitions revoked needlessly"
JOBS = "thousand jobs a second"
COMMITS = "transactions a second"


def java(rig: Rig, program: str, broker: Broker, *arguments: Word) -> list[float]:
    """The numbers that the program prints."""
    command: list[Word] = ["java", "-cp", f"{rig.kafka_home}/libs/*", PROGRAMS / program, broker.bootstrap]
    return [float(word) for word in output([*command, *arguments]).split()]


def beside_kafka(rig: Rig, state_topic: str, measure: Callable[[Broker], Figures]) -> Samples:
    """Flushing Kafka also flushes the internal topic that has the coordinator's state."""
    kafkas = rig.kafka()
    if not kafkas:
        say("  it needs Kafka's client, so this row is skipped.")
        return {}
    # This warms the coordinator up, and has it create its topic.
    measure(kafkas[KAFKA])

    def flushing() -> Figures:
        kafkas[FLUSHING].alter(state_topic, "flush.messages=1")
        figures = measure(kafkas[FLUSHING])
        kafkas[FLUSHING].alter(state_topic, f"flush.messages={2**63 - 1}")
        return figures

    with rig.whittle() as whittle:
        contenders = {WHITTLE: partial(measure, whittle), KAFKA: partial(measure, kafkas[KAFKA])}
        return rig.alternate({**contenders, FLUSHING: flushing})


@row(Target(SETTLED, KAFKA, at_most=1), Target(NEEDLESS, at_most=0))
def join(rig: Rig) -> Samples:
    """one member joins a KIP-848 group of 100 on 1,000 partitions, with a heartbeat of 5 s"""
    kafka = rig.kafka().get(KAFKA)
    if kafka is None:
        say("  it needs Kafka's client, so this row is skipped.")
        return {}
    samples: Samples = {SETTLED: {}, NEEDLESS: {}}
    with rig.whittle() as whittle:
        for name, broker in {WHITTLE: whittle, KAFKA: kafka}.items():
            with broker.topic(partitions=1000) as topic:
                printed = java(rig, "Join.java", broker, topic, 1000, 100, 2 * rig.rounds - 1)
            samples[SETTLED][name], samples[NEEDLESS][name] = printed[::2], printed[1::2]
    return samples


@row(Target(JOBS, FLUSHING, at_least=1))
def queue(rig: Rig) -> Samples:
    """a share group of 8 workers takes 2 million jobs from one partition"""

    def measure(broker: Broker) -> Figures:
        with broker.topic(partitions=1) as topic:
            return {JOBS: java(rig, "Workers.java", broker, topic, 8, rig.scaled(2_000_000))[0] / 1e3}

    return beside_kafka(rig, "__share_group_state", measure)


@row(Target(COMMITS, FLUSHING, at_least=2))
def transactions(rig: Rig) -> Samples:
    """one producer commits one record at a time"""

    def measure(broker: Broker) -> Figures:
        with broker.topic(partitions=1) as topic:
            return {COMMITS: java(rig, "Transactions.java", broker, topic, rig.seconds)[0]}

    return beside_kafka(rig, "__transaction_state", measure)
