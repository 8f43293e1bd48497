"""librdkafka's own integration tests, from the source that the rdkafka-sys crate carries."""

import fcntl
import json
import os
import re
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from confluent_kafka.admin import AclBinding, AdminClient

from broker import ROOT, Broker, cluster, run

BUILD = ROOT / "target/librdkafka"
LINES = (Path(__file__).parent / "librdkafka.txt").read_text().splitlines()
ROWS = [line.split("#")[0].split() for line in LINES]
SETS = {"quick", "full"} if os.environ.get("LIBRDKAFKA") == "all" else {"quick"}
CHOSEN = [pytest.param(row[1], row[2:], id=row[1]) for row in ROWS if row and row[0] in SETS]
PASSED_ON = ("KAFKA_J", "PATH", "LOG_DIR", "TEST_CONSUMER_GROUP_PROTOCOL")

pytestmark = pytest.mark.timeout(1800)


def build():
    metadata = ["metadata", "--format-version=1", "--locked", "--filter-platform=host-tuple"]
    packages = json.loads(run("env", "-C", ROOT, "cargo", *metadata, timeout=600))["packages"]
    crate = next(Path(package["manifest_path"]).parent for package in packages if package["name"] == "rdkafka-sys")
    shutil.copytree(crate / "librdkafka", BUILD, dirs_exist_ok=True)
    # Without optimisation it builds several times faster.
    configure = ["--disable-curl", "--disable-gssapi", "--disable-optimization", "--disable-debug-symbols"]
    make = ["make", f"-j{os.cpu_count()}"]
    for step in (["bash", "configure", *configure], [*make, "libs"], [*make, "-C", "tests", "build"]):
        run("env", "-C", BUILD, *step, timeout=1200)


@pytest.fixture(scope="session")
def runner():
    program = BUILD / "tests/test-runner"
    # Each of pytest's workers has a session of its own.
    with BUILD.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.exists():
            build()
    return program


def allow_all_but_what_is_denied(broker):
    """Leaves the anonymous user subject to ACLs, and with one that allows everything."""
    admin = AdminClient({"bootstrap.servers": broker.address, "log_level": 0})
    resources = [("TOPIC", "*"), ("GROUP", "*"), ("BROKER", "kafka-cluster")]
    rules = [AclBinding(kind, name, "LITERAL", "User:*", "*", "ALL", "ALLOW") for kind, name in resources]
    for created in admin.create_acls(rules).values():
        created.result(30)
    broker.flags = tuple(flag for flag in broker.flags if not flag.startswith("--super-users"))
    broker.crash_and_restart()


def allow_short_locks(broker):
    script = Path(os.environ["KAFKA_HOME"]) / "bin/kafka-configs.sh"
    change = "--entity-type brokers --entity-default --add-config group.share.min.record.lock.duration.ms=1000"
    run(script, "--bootstrap-server", broker.address, "--alter", *change.split())


@pytest.mark.parametrize(("name", "needs"), CHOSEN)
def test_librdkafka(runner, tmp_path, name, needs):
    if "kafka-home" in needs and "KAFKA_HOME" not in os.environ:
        pytest.skip("it calls Kafka's tools: set KAFKA_HOME")
    if "classic" in needs and os.environ.get("TEST_CONSUMER_GROUP_PROTOCOL") == "consumer":
        pytest.skip("it is for the classic protocol")
    name, _, part = name.partition("/")
    scenario = "noautocreate" if "noautocreate" in needs else "default"
    flags = ["--default-partitions=4", f"--auto-create-topics={str(scenario == 'default').lower()}"]
    if {"acls", "denials"} & set(needs):
        flags += ["--acls", "--super-users=ANONYMOUS"]
    with ExitStack() as running:
        if "three-nodes" in needs:
            nodes = running.enter_context(cluster(tmp_path, *flags))
        else:
            nodes = [running.enter_context(Broker(tmp_path, *flags))]
        broker = nodes[0]
        if "denials" in needs:
            allow_all_but_what_is_denied(broker)
        if "short-locks" in needs:
            allow_short_locks(broker)
        (tmp_path / "test.conf").write_text(f"bootstrap.servers={broker.address}\n")
        environment = {
            **{key: value for key, value in os.environ.items() if key.startswith(PASSED_ON)},
            "LD_LIBRARY_PATH": f"{BUILD}/src:{BUILD}/src-cpp",
            # The runner takes every test with this number that fits the scenario.
            "TESTS": name[:4],
            # It makes allowance for a slow machine.
            "CI": "true",
            "TEST_KAFKA_VERSION": "4.3.1",
            "BROKERS": broker.address,
            **({"SUBTESTS": f"do_test_{part}:"} if part else {}),
            **({"KAFKA_PATH": os.environ["KAFKA_HOME"]} if "kafka-home" in needs else {}),
        }
        command = [runner, "-L", "-p1", "-s", scenario]
        with (tmp_path / "runner.log").open("wb") as log:
            done = subprocess.run(command, cwd=tmp_path, env=environment, stdout=log, stderr=log, check=False)
        printed = (tmp_path / "runner.log").read_text(errors="replace")
        assert all(node.process.poll() is None for node in nodes), "a broker has died"
    failures = "\n".join(re.findall(r"### Test .* failed at .*\n.*", printed))
    assert done.returncode == 0, failures or printed[-3000:]
    assert re.search(rf" {name} +\| +PASSED", printed), "the runner skipped it"
    assert not part or re.search(rf"\[ do_test_{part}:.*PASS", printed), "the runner skipped that part"
