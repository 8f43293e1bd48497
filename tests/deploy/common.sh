# shellcheck shell=bash
# What the scripts here share: a scratch directory, and a broker that ends with them.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

# Not /tmp, which may be tmpfs, and not the checkout, which other users may not be able to enter.
scratch=$(mktemp -d /var/tmp/whittle-deploy.XXXXXX)
chmod 755 "$scratch"
broker=
trap '[[ -z $broker ]] || kill "$broker"; wait; rm -rf "$scratch"' EXIT

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# Starts `whittle serve` by the command given, and sets $broker, $address and $admin.
start_broker() {
  local ports
  read -ra ports < <(python3 -c '
import socket
servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
print(*(server.getsockname()[1] for server in servers))')
  address=127.0.0.1:${ports[0]} admin=127.0.0.1:${ports[1]}
  "$@" --listen "$address" --admin-listen "$admin" --shards 2 --memory 512MiB 2>"$scratch/log" &
  broker=$!
  curl --noproxy '*' -sf --retry 60 --retry-delay 1 --retry-all-errors -o /dev/null "$admin/ready" ||
    fail "the broker did not start: $(cat "$scratch/log")"
}

stop_broker() {
  kill "$broker"
  wait "$broker" || fail "the broker did not stop cleanly: $(cat "$scratch/log")"
  broker=
}

# Produces, purges and consumes in a group.
exercise_broker() {
  printf 'one\ntwo\n' | kcat -P -b "$address" -t trial -p 0 -z zstd
  echo three | kcat -P -b "$address" -t trial -p 0 -H whittle.purge.before=self
  [[ $(timeout 60 kcat -b "$address" -G readers -X auto.offset.reset=earliest -eq trial) == three ]] ||
    fail "the consumer did not get just the last record"
}
