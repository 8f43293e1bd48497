"""Real nodes under partitions, kills and pauses. The soak's writers check each record's history."""

import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from confluent_kafka.admin import AdminClient, NewTopic
from network import three_nodes
from soak.clients import Writer
from soak.models import TOPICS

from broker import eventually

ROUNDS = int(os.environ.get("NETWORK_ROUNDS", "1"))
WATCHED = "timed"

pytestmark = [
    pytest.mark.skipif(os.geteuid() != 0, reason="it needs root, for network namespaces"),
    pytest.mark.timeout(850),
]


def isolate(victim, others):
    victim.hear_nothing_from(*others)
    for other in others:
        other.hear_nothing_from(victim)


def deafen(victim, others):
    victim.hear_nothing_from(*others)


def cut_one_link(victim, others):
    victim.hear_nothing_from(others[0])


def lose_packets(victim, others):
    victim.hear_nothing_from(*others, percent=30)


def pause(victim, _):
    victim.process.send_signal(signal.SIGSTOP)


def kill(victim, _):
    victim.kill()


def kill_all(victim, others):
    for node in (victim, *others):
        node.kill()


def heal(nodes):
    for node in nodes:
        node.hear_nothing_from()
        if node.process.returncode is None:
            node.process.send_signal(signal.SIGCONT)
        else:
            node.start()
        assert node.process.poll() is None, (node.home / "broker.log").read_text()[-2000:]


def watch_for_stale_reads(node, model, stop):
    """A node that answers must know of all that was acknowledged before it was asked."""
    outcomes = Counter()
    while not stop.wait(0.02):
        acknowledged, answer = model.end, node.end_offset(WATCHED)
        outcomes["refused" if answer is None else "fresh" if answer >= acknowledged else "stale"] += 1
    return outcomes


def test_no_record_is_lost_repeated_reordered_or_revived_and_no_deposed_leader_serves(tmp_path):
    rng, stop = random.Random(1), Event()
    with three_nodes(tmp_path) as nodes, ThreadPoolExecutor(len(nodes)) as pool:
        bootstrap = ",".join(f"{node.host}:9092" for node in nodes)
        admin, writers = AdminClient({"bootstrap.servers": bootstrap, "log_level": 0}), []
        for topic in (WATCHED, "marked", "deduplicated", "counted", "transactional"):
            models = [TOPICS[topic](f"{topic}-{index}", 3600, 1) for index in range(3)]
            config = dict(it.split("=") for it in [*models[0].configs(), "max.compaction.lag.ms=2000"])
            admin.create_topics([NewTopic(topic, 3, 3, config=config)], request_timeout=60)[topic].result(60)
            writers.append(Writer(topic, bootstrap, models, rate=150))
        watches = [pool.submit(watch_for_stale_reads, node, writers[0].models[0], stop) for node in nodes]

        def audited(counts):
            assert [writer.failure for writer in writers if writer.failure] == []
            return all(writer.audits > count for writer, count in zip(writers, counts, strict=True))

        def leaders():
            return [node for node in nodes if node.end_offset(WATCHED) is not None]

        try:
            for writer in writers:
                writer.start()
            for fault in [isolate, pause, kill, deafen, cut_one_link, lose_packets, kill_all] * ROUNDS:
                eventually(leaders, "there is a leader")
                victim = (leaders() or nodes)[0]
                fault(victim, [node for node in nodes if node is not victim])
                time.sleep(rng.uniform(4, 7))
                heal(nodes)
                counts = [writer.audits for writer in writers]
                for writer in writers:
                    writer.audit_due.set()
                eventually(lambda counts=counts: audited(counts), f"the audits after {fault.__name__}", 180)
        finally:
            stop.set()
            for writer in writers:
                writer.stopping.set()
        for writer in writers:
            writer.join(180)
        assert audited([0] * len(writers))

    reads = sum((watch.result() for watch in watches), Counter())
    models = [model for writer in writers for model in writer.models]
    fates = sum((model.fates for model in models), Counter())
    print(f"{sum(model.acknowledged for model in models)} records acknowledged; ended: {fates}; reads: {reads}")
    assert set(reads) == {"fresh", "refused"}
    assert set(fates) == {"a marker", "being a duplicate", "a count", "an abort"}
