"""The command line of perf/run-soak: it kills the broker, watches its resources, and judges."""

import argparse
import os
import random
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from kit.brokers import Broker, start_whittle
from kit.process import Failure, disk_bytes, expect, wait_for

from .clients import PATIENCE, Client, Follower, Writer
from .models import TOPICS

ROOT = Path(__file__).resolve().parents[2]
PARTITIONS = 2
MEMORY_MIB = 256
RESOURCES = ["memory, MiB", "descriptors", "disk, MiB"]
# The last third of the run may peak this much higher than the middle third.
GROWTH = 1.15


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Loads a broker, and kills it again and again.")
    add = parser.add_argument
    add("--kills", type=int, default=30, help="how many kills (default: 30)")
    add("--every", type=float, default=60, help="the seconds between kills (default: 60)")
    add("--rate", type=float, default=300, help="records a second for each topic (default: 300)")
    add("--seed", type=int, default=1, help="decides the records (default: 1)")
    add("--dir", type=Path, default=ROOT / "target" / "soak", help="for the broker's data")
    add("--binary", type=Path, default=ROOT / "target" / "release" / "whittle")
    options = parser.parse_args()
    if options.kills < 3 or min(options.every, options.rate) <= 0:
        parser.error("--kills must be 3 or more, and --every and --rate above 0")
    if not os.access(options.binary, os.X_OK):
        parser.error(f"{options.binary} is not a program; run cargo build --release")
    return options


def make_writer(broker: Broker, topic: str, options: argparse.Namespace) -> Writer:
    # Records outlast a whole round, so an audit sees each before retention takes it.
    names = [f"{topic}-{index}" for index in range(PARTITIONS)]
    models = [TOPICS[topic](name, options.every * 1.5, options.seed) for name in names]
    configs = [f"segment.ms={options.every * 1000 / 6:.0f}", *models[0].configs()]
    broker.topic_command("create", topic, "-p", PARTITIONS, *(f"--config={c}" for c in configs))
    return Writer(topic, broker.bootstrap, models, options.rate)


def check(clients: list[Client]) -> None:
    for client in clients:
        expect(client.failure is None, f"{client.topic}: {client.failure}")


def watch(broker: Broker, clients: list[Client], until: float) -> list[float]:
    """Gives the peak of each of the resources."""
    node, peaks = broker.nodes[0], [0.0] * len(RESOURCES)
    while True:
        check(clients)
        expect(node.process.poll() is None, f"the broker exited with {node.process.returncode}")
        descriptors = len(os.listdir(f"/proc/{node.process.pid}/fd"))
        now = [node.peak_rss_mib(), descriptors, disk_bytes(broker.directory) / (1 << 20)]
        peaks = [max(pair) for pair in zip(peaks, now, strict=True)]
        if (left := until - time.monotonic()) <= 0:
            return peaks
        time.sleep(min(left, 0.5))


def soak(broker: Broker, options: argparse.Namespace) -> None:
    node = broker.nodes[0]
    node.await_port()
    writers = [make_writer(broker, topic, options) for topic in TOPICS]
    follower = Follower(writers[0].topic, broker.bootstrap, PARTITIONS)
    clients: list[Client] = [*writers, follower]
    for client in clients:
        client.start()
    started, rounds = time.monotonic(), []
    print(f"| kill | {' | '.join(RESOURCES)} | restart, s | acknowledged |\n{'| --- ' * 6}|")
    for kill in range(1, options.kills + 1):
        # Kills on the dot would always meet the cleaner's timers in the same phase.
        due = started + (kill + random.uniform(-0.1, 0.1)) * options.every
        rounds.append(watch(broker, clients, due))
        node.kill()
        killed = time.monotonic()
        restart(broker)
        peaks = " | ".join(f"{peak:.0f}" for peak in rounds[-1])
        total = sum(model.acknowledged for writer in writers for model in writer.models)
        print(f"| {kill} | {peaks} | {time.monotonic() - killed:.2f} | {total:,} |", flush=True)
        for writer in writers:
            writer.audit_due.set()
    for writer in writers:
        writer.stopping.set()
    wait_for("the last audits", lambda: not any(w.is_alive() for w in writers), limit=3 * PATIENCE)
    check(clients)
    ends = [model.end for model in writers[0].models]
    wait_for("the group to reach the end", lambda: follower.positions == ends, limit=PATIENCE)
    follower.stopping.set()
    follower.join()
    account(writers)
    judge(rounds)
    errors = [line for line in node.log.read_text().splitlines() if "ERROR" in line]
    expect(not errors, f"the broker logged errors, such as {errors[:1]}")


def restart(broker: Broker) -> None:
    """The kernel lets go of a dead process's rings, and so of its ports, a moment later."""
    node = broker.nodes[0]
    flags = [node.command.index(flag) for flag in ("--listen", "--admin-listen")]
    ports = [int(node.command[flag + 1].rpartition(":")[2]) for flag in flags]
    wait_for("the broker's ports", lambda: all(map(is_free, ports)), pause=0.01)
    node.start()
    node.await_port()


def is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def account(writers: list[Writer]) -> None:
    models = [model for writer in writers for model in writer.models]
    fates = sum((model.fates for model in models), Counter[str]())
    total, live = sum(m.acknowledged for m in models), sum(len(m.live) for m in models)
    print(f"\n{total:,} records acknowledged, {sum(w.audits for w in writers)} audits of a topic")
    print(f"{live:>12,} read back at the end")
    for fate, count in fates.most_common():
        print(f"{count:>12,} ended by {fate}")
    expect(total == live + fates.total(), "the records do not add up")


def judge(rounds: list[list[float]]) -> None:
    third = len(rounds) // 3
    for n, name in enumerate(RESOURCES):
        middle = max(peaks[n] for peaks in rounds[-2 * third : -third])
        last = max(peaks[n] for peaks in rounds[-third:])
        print(f"{name}: a peak of {middle:.0f} in the middle third, and {last:.0f} in the last")
        expect(last <= middle * GROWTH, f"{name} has not levelled off")
    expect(max(peaks[0] for peaks in rounds) <= MEMORY_MIB, "the broker went over --memory")


def main() -> None:
    options = arguments()
    options.dir.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix="run-", dir=options.dir.resolve()))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    broker = start_whittle(options.binary.resolve(), scratch / "broker", 1, f"{MEMORY_MIB}MiB")
    try:
        soak(broker, options)
    except (Failure, KeyboardInterrupt) as failure:
        sys.exit(f"FAILED: {str(failure) or 'interrupted'}\nThe data and the log are in {scratch}")
    finally:
        broker.nodes[0].kill()
    shutil.rmtree(scratch)
    print("passed")
