"""Three nodes on this machine, at replication factor 3."""

import time
from functools import partial

from kit.process import Word
from kit.results import Figures, Samples, Target
from kit.rig import FLUSHING, WHITTLE, Rig, each

from .background import idle_percent
from .row import row
from .speed import end_to_end, produce_flat_out


@row(Target("MB/s", FLUSHING, at_least=1.5))
def cluster_throughput(rig: Rig) -> Samples:
    """1 KiB records on 16 partitions of three nodes"""
    rig.need_disk(8)
    with rig.whittle(nodes=3) as whittle:
        return rig.alternate(each({WHITTLE: whittle, **rig.kafka(3)}, partial(produce_flat_out, rig)))


@row(Target("p99 ms", FLUSHING, at_most=0.6))
def cluster_latency(rig: Rig) -> Samples:
    """end to end at 2,000 records a second, on three nodes"""
    with rig.whittle(nodes=3) as whittle:
        return end_to_end(rig, "cluster-latency", {WHITTLE: whittle, **rig.kafka(3)}, 2000)


@row(Target("longest wait, seconds", at_most=3))
def failover(rig: Rig) -> Samples:
    """the longest that a record waits when a leader is killed, with every record checked"""
    rig.stop_kafka()

    def measure() -> Figures:
        flags: list[Word] = ["--rate", 1000, "--warm-up", "1s"]
        with rig.whittle(nodes=3) as whittle:
            whittle.topic_command("create", "led", "-p", 6, "-r", 3)
            with whittle.bench_meanwhile("led", None, *flags) as report:
                time.sleep(3)
                leader = whittle.topic_command("describe", "led")["partitions"][0]["leader"]
                whittle.nodes[leader - 1].kill()
                time.sleep(4)
        return {"longest wait, seconds": report["produce"]["latency_ms"]["max"] / 1e3}

    return rig.alternate({WHITTLE: measure})


@row(Target("idle % of a core", at_most=5))
def cluster_idle(rig: Rig) -> Samples:
    """1,000 idle partitions on three nodes, for the busiest node"""
    rig.stop_kafka()
    count = rig.scaled(1000)

    def measure() -> Figures:
        with rig.whittle(nodes=3) as whittle:
            whittle.topic_command("create", "wide", "-p", count, "-r", 3)
            whittle.bench("wide", None, "--records", count, "--batch-size", 1)
            time.sleep(2 * rig.seconds)
            return {"idle % of a core": idle_percent(rig, whittle)}

    return rig.alternate({WHITTLE: measure}, rounds=1)
