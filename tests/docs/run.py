#!/usr/bin/env python3
"""Runs the examples in the README and the manual against a broker, and compares their output.

    tests/docs/run.py [BINARY]

In a `console` block, a line that starts with `$ ` is a command, and what follows is its output.
A page's first `java` block makes the producer. Each later one is another form of the `console`
block before it: if KAFKA_HOME is set, the page is run again with those in their place.
"""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = ["README.md", *(f"docs/{name}.md" for name in ("recipes", "commands", "keys", "moving", "backups"))]
ADDRESS_ON_PAGE, HTTP_ON_PAGE = "localhost:9092", "localhost:8082"
# A page that names it gets a second broker.
SOURCE_ON_PAGE = "localhost:9094"
PATIENCE_S = 60

JAVA_CLASS = """
import static java.nio.charset.StandardCharsets.UTF_8;
import java.util.*;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.serialization.*;

class %s {
    public static void main(String[] arguments) throws Exception {
%s
        producer.close();
    }
}
"""


@dataclass
class Step:
    command: str
    output: str = ""


@dataclass
class Session:
    """A directory with a broker running in it."""

    home: Path
    address: str
    http_address: str
    environment: dict[str, str]

    def check(self, step: Step) -> None:
        with subprocess.Popen(
            ["bash", "-o", "pipefail", "-c", step.command],
            cwd=self.home,
            env=self.environment,
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        ) as shell:
            try:
                output, errors = shell.communicate(timeout=PATIENCE_S)
            except subprocess.TimeoutExpired:
                os.killpg(shell.pid, signal.SIGKILL)
                sys.exit(f"$ {step.command}\nnever ended")
        if (shell.returncode, output) != (0, step.output):
            sys.exit(
                f"$ {step.command}\n{output}{errors}ended with {shell.returncode}, and the page shows:\n{step.output}"
            )


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def await_ready(broker: subprocess.Popen[bytes], admin_port: int) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + PATIENCE_S
    while broker.poll() is None and time.monotonic() < deadline:
        try:
            direct.open(f"http://127.0.0.1:{admin_port}/ready", timeout=5).close()
        except OSError:
            time.sleep(0.05)
        else:
            return
    sys.exit("the broker did not start")


@contextmanager
def start(binary: Path) -> Iterator[Session]:
    # Under target/, since /tmp may be tmpfs, which has no direct I/O.
    (ROOT / "target").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "target") as name:
        home, (port, admin_port, http_port) = Path(name), free_ports(3)
        (home / "whittle").symlink_to(binary)
        address = f"localhost:{port}"
        environment = {
            "PATH": f"{home}:{os.environ['PATH']}",
            "KAFKA_BOOTSTRAP": address,
            "CLASSPATH": f"{os.environ.get('KAFKA_HOME')}/libs/*:.",
        }
        flags = f"--listen 127.0.0.1:{port} --admin-listen 127.0.0.1:{admin_port} --http-listen 127.0.0.1:{http_port}"
        flags += " --shards 2 --memory 512MiB --log-level warn,audit=off"
        serve = [str(binary), "serve", *flags.split()]
        with subprocess.Popen(serve, cwd=home, env=environment) as broker:
            try:
                await_ready(broker, admin_port)
                yield Session(home, address, f"localhost:{http_port}", environment)
            finally:
                broker.kill()


def console_steps(block: str) -> list[Step]:
    steps: list[Step] = []
    for line in block.replace("\\\n", "").splitlines():
        if line.startswith("$ "):
            steps.append(Step(line.removeprefix("$ ")))
        else:
            steps[-1].output += line + "\n"
    return steps


def run_page(page: str, binary: Path, with_java: bool) -> None:
    with start(binary) as session, ExitStack() as others:
        text = (ROOT / page).read_text()
        text = text.replace(ADDRESS_ON_PAGE, session.address).replace(HTTP_ON_PAGE, session.http_address)
        if SOURCE_ON_PAGE in text:
            text = text.replace(SOURCE_ON_PAGE, others.enter_context(start(binary)).address)
        blocks: list[list[Step]] = []
        producer = None
        for kind, code in re.findall(r"^```(console|java)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            if kind == "console":
                blocks.append(console_steps(code))
            elif with_java and producer is None:
                producer = code
            elif with_java:
                name = f"Block{len(blocks)}"
                source = JAVA_CLASS % (name, f"{producer}{code}")
                (session.home / f"{name}.java").write_text(source)
                blocks[-1] = [Step(f"java {name} >&2")]
        steps = [step for block in blocks for step in block]
        if not any(step.output for step in steps):
            sys.exit(f"{page} has no example that shows its output")
        if with_java:
            session.check(Step("javac -proc:none Block*.java"))
        for step in steps:
            session.check(step)
        print(f"{page}: {len(steps)} commands agree{', with Java' * with_java}")


def main() -> None:
    binary = Path(sys.argv[1] if sys.argv[1:] else ROOT / "target/release/whittle")
    for page in PAGES:
        run_page(page, binary.resolve(), with_java=False)
        if "```java" not in (ROOT / page).read_text():
            continue
        if "KAFKA_HOME" in os.environ:
            run_page(page, binary.resolve(), with_java=True)
        else:
            print(f"{page}: the Java forms are skipped, since KAFKA_HOME is not set")


if __name__ == "__main__":
    main()
