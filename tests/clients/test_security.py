"""TLS, SASL and ACLs as librdkafka, kafka-python and Kafka's own tools meet them."""

import json
import os
import subprocess
import time
from pathlib import Path

import kafka.admin
import kafka.errors
import pytest
from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition, admin

import kafka
from broker import Broker, eventually, run

PASSWORDS = {"admin": "correct horse", "ann": "battery-staple"}
MECHANISMS = ["SCRAM-SHA-256", "SCRAM-SHA-512", "PLAIN"]
PURGE = [("whittle.purge.before", b"self")]


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    home = tmp_path_factory.mktemp("pki")
    new_key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    authority = ["-CA", home / "ca.crt", "-CAkey", home / "ca.key"]
    usage = ["-addext", "keyUsage=keyCertSign"]
    run("openssl", "req", "-x509", *new_key, *usage, "-subj", "/CN=ca", "-keyout", authority[3], "-out", authority[1])
    for name, days in [("expired", "0"), ("broker", "1"), ("app", "1")]:
        subject = ["-subj", f"/O=Acme/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
        request = run("openssl", "req", *new_key, *subject, "-keyout", home / f"{name}.key")
        signing = ["-req", "-days", days, "-copy_extensions", "copy", *authority]
        run("openssl", "x509", *signing, "-out", home / f"{name}.crt", stdin=request)
    eventually(lambda: time.time() > (home / "expired.crt").stat().st_mtime + 2, "the certificate has expired")
    (home / "password").write_text(PASSWORDS["admin"] + "\n")
    return home


class Secured(Broker):
    """A broker with ACLs, a sasl_ssl and an ssl listener, the users admin and ann, and one record in `orders`."""

    def __init__(self, home, pki, *flags):
        super().__init__(home)
        self.pki, other = pki, Broker(home)
        self.ports += other.ports
        self.sasl, self.ssl = other.address, other.admin_address
        self.flags = (
            *("--listen", f"sasl_ssl://{self.sasl},ssl://{self.ssl}", "--log-format=json", "--log-level=trace"),
            *(f"--tls-cert={pki}/broker.crt", f"--tls-key={pki}/broker.key", f"--tls-ca={pki}/ca.crt"),
            *("--tls-client-auth=requested", "--acls", "--super-users=admin"),
            *("--bootstrap-user=admin", f"--bootstrap-password-file={pki}/password", *flags),
        )

    def __enter__(self):
        self.start()
        self.admin = admin.AdminClient(self.login("admin"))
        self.admin.create_topics([admin.NewTopic("orders", 1)])["orders"].result(30)
        scram = admin.ScramCredentialInfo(admin.ScramMechanism.SCRAM_SHA_512, 8192)
        ann = admin.UserScramCredentialUpsertion("ann", scram, PASSWORDS["ann"].encode())
        self.admin.alter_user_scram_credentials([ann])["ann"].result(30)
        assert produce(self.login("admin")) is None
        return self

    def login(self, user, mechanism="SCRAM-SHA-512", password=None):
        sasl = {"sasl.mechanism": mechanism, "sasl.username": user, "sasl.password": password or PASSWORDS[user]}
        trust = {"ssl.ca.location": str(self.pki / "ca.crt"), "log_level": 0}
        return {"bootstrap.servers": self.sasl, "security.protocol": "sasl_ssl", **sasl, **trust}

    def certified(self, name):
        files = {"ca": "ca.crt", "certificate": f"{name}.crt", "key": f"{name}.key"}
        locations = {f"ssl.{kind}.location": str(self.pki / file) for kind, file in files.items()}
        return {"bootstrap.servers": self.ssl, "security.protocol": "ssl", "log_level": 0, **locations}

    def allow(self, user, operation, kind="TOPIC", name="ord"):
        rule = admin.AclBinding(kind, name, "PREFIXED", f"User:{user}", "*", operation, "ALLOW")
        self.admin.create_acls([rule])[rule].result(30)

    def marks(self):
        consumer = Consumer({**self.login("admin"), "group.id": "unused"})
        try:
            return consumer.get_watermark_offsets(TopicPartition("orders", 0), 30)
        finally:
            consumer.close()

    def log(self):
        return (self.home / "broker.log").read_text()

    def audit(self, action):
        lines = map(json.loads, self.log().split("\n")[:-1])
        return [line for line in lines if line["target"] == "audit" and line["action"] == action]


@pytest.fixture
def secured(tmp_path, pki):
    with Secured(tmp_path, pki) as broker:
        yield broker
    assert not any(password in broker.log() for password in PASSWORDS.values())


def produce(config, headers=(), value=b"v"):
    """The first error that librdkafka meets in sending one record, if it meets one."""
    outcomes = []
    producer = Producer({**config, "client.id": "till", "error_cb": outcomes.append})
    producer.produce("orders", value, headers=list(headers), on_delivery=lambda error, _: outcomes.append(error))
    eventually(lambda: producer.poll(0.05) and outcomes, "the producer has an outcome")
    producer.purge()
    return outcomes[0]


def for_python(config):
    """A librdkafka configuration in kafka-python's words."""
    names = {
        "bootstrap.servers": "bootstrap_servers",
        "sasl.mechanism": "sasl_mechanism",
        "sasl.username": "sasl_plain_username",
        "sasl.password": "sasl_plain_password",
        "ssl.ca.location": "ssl_cafile",
        "ssl.certificate.location": "ssl_certfile",
        "ssl.key.location": "ssl_keyfile",
    }
    renamed = {names[name]: value for name, value in config.items() if name in names}
    return {**renamed, "security_protocol": config["security.protocol"].upper()}


def produce_with_python(config, headers=(), **more):
    producer = kafka.KafkaProducer(**for_python(config), **more)
    try:
        return producer.send("orders", b"v", headers=list(headers)).get(30).offset
    finally:
        producer.close(timeout=5)


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_each_mechanism_takes_the_right_password_and_no_other(secured, mechanism):
    wrong = secured.login("admin", mechanism, "incorrect horse")
    assert produce(wrong).code() == KafkaError._AUTHENTICATION
    with pytest.raises(kafka.errors.KafkaError):
        produce_with_python(wrong, bootstrap_timeout_ms=1000)
    assert {line["client"][:5] for line in secured.audit("login_refused")} >= {"till", "kafka"}
    assert secured.marks() == (0, 1)
    assert produce(secured.login("admin", mechanism)) is None
    assert produce_with_python(secured.login("admin", mechanism)) == 2


def test_the_older_librdkafka_of_kcat_logs_in(secured):
    options = [f"-X{name}={value}" for name, value in secured.login("admin").items()]
    assert run("kcat", "-C", "-e", "-q", "-t", "orders", *options) == "v\n"


def test_a_certificate_names_its_holder_and_an_expired_one_is_refused(secured):
    assert produce(secured.certified("app")).code() == KafkaError.TOPIC_AUTHORIZATION_FAILED
    for name in ("app", "expired"):
        secured.allow(f"CN={name},O=Acme", "WRITE")
    assert "expired" in produce(secured.certified("expired")).str()
    with pytest.raises(kafka.errors.KafkaError):
        produce_with_python(secured.certified("expired"), bootstrap_timeout_ms=1000)
    assert "expired" in secured.audit("tls_refused")[-1]["detail"]
    assert secured.marks() == (0, 1)
    assert produce(secured.certified("app"), value=os.urandom(900_000)) is None
    assert produce_with_python(secured.certified("app")) == 2


def test_a_marker_needs_delete_and_leaves_an_audit_line(secured):
    secured.allow("ann", "WRITE")
    assert produce(secured.login("ann"), PURGE).code() == KafkaError.TOPIC_AUTHORIZATION_FAILED
    with pytest.raises(kafka.errors.TopicAuthorizationFailedError):
        produce_with_python(secured.login("ann"), PURGE)
    assert (secured.marks(), secured.audit("marker")) == ((0, 1), [])
    assert produce(secured.login("ann")) is None
    secured.allow("ann", "DELETE")
    assert produce(secured.login("ann"), PURGE) is None
    assert secured.marks() == (2, 3)
    [line] = secured.audit("marker")
    fields = ["principal", "client", "resource", "first_offset", "last_offset"]
    assert [line[field] for field in fields] == ["User:ann", "till", "orders-0", 0, 1]


def test_a_consumer_needs_its_group_as_well_as_its_topic(secured):
    def first_message():
        consumer = Consumer({**secured.login("ann"), "group.id": "billing", "auto.offset.reset": "earliest"})
        consumer.subscribe(["orders"])
        try:
            return consumer.poll(30)
        finally:
            consumer.close()

    secured.allow("ann", "READ")
    assert first_message().error().code() == KafkaError.GROUP_AUTHORIZATION_FAILED
    secured.allow("ann", "READ", "GROUP", "bill")
    assert first_message().value() == b"v"


def test_users_and_acls_are_managed_from_python_and_outlive_a_crash(secured):
    api = kafka.admin
    manager = kafka.KafkaAdminClient(**for_python(secured.login("admin")))
    manager.alter_user_scram_credentials([api.UserScramCredentialUpsertion("b,o=b", "SCRAM-SHA-256", "hunter22")])
    manager.alter_user_scram_credentials([api.UserScramCredentialDeletion("ann", "SCRAM-SHA-512")])
    orders = api.ResourcePattern(api.ResourceType.TOPIC, "orders")
    rules = [api.ACL("User:*", "*", api.ACLOperation.WRITE, kind, orders) for kind in (3, 2)]
    assert manager.create_acls(rules)["failed"] == []
    [(_, [deleted], _)] = manager.delete_acls([rules[1]])
    assert deleted == rules[1]
    manager.close()
    secured.crash_and_restart()
    assert produce(secured.login("b,o=b", "SCRAM-SHA-256", "hunter22")) is None
    assert produce(secured.login("ann")).code() == KafkaError._AUTHENTICATION
    restarted = admin.AdminClient(secured.login("admin"))
    assert sorted(restarted.describe_user_scram_credentials().result(30)) == ["admin", "b,o=b"]
    stored = b"".join(path.read_bytes() for path in (secured.home / "data").rglob("*") if path.is_file())
    assert b"b,o=b" in stored
    assert not any(secret.encode() in stored for secret in ["hunter22", *PASSWORDS.values()])


def test_an_anonymous_client_can_grant_itself_nothing(secured):
    stranger = admin.AdminClient({"bootstrap.servers": secured.address, "log_level": 0})
    rule = admin.AclBinding("TOPIC", "*", "LITERAL", "User:*", "*", "ALL", "ALLOW")
    with pytest.raises(KafkaException, match="CLUSTER_AUTHORIZATION_FAILED"):
        stranger.create_acls([rule])[rule].result(30)
    assert stranger.list_topics(timeout=30).topics == {}


def test_clients_authenticate_again_on_a_connection_that_stays_open(tmp_path, pki):
    with Secured(tmp_path, pki, "--sasl-max-session=2s") as secured:
        secured.allow("ann", "WRITE")
        errors = []
        producer = Producer({**secured.login("ann"), "error_cb": errors.append})
        until = time.monotonic() + 5
        while time.monotonic() < until:
            producer.produce("orders", b"v")
            assert producer.flush(30) == 0
            time.sleep(0.05)
        assert errors == []
        assert 'whittle_authentications_total{outcome="renewed"} 0' not in secured.http("/metrics")
        assert 'whittle_authentications_total{outcome="renewed"}' in secured.http("/metrics")


@pytest.mark.skipif("KAFKA_HOME" not in os.environ, reason="set KAFKA_HOME")
def test_kafkas_own_tools_manage_users_and_acls(secured, tmp_path):
    def tool(name, line, user="admin", password=None):
        login = f'username="{user}" password="{password or PASSWORDS[user]}"'
        (tmp_path / "client.properties").write_text(
            "security.protocol=SASL_SSL\nsasl.mechanism=SCRAM-SHA-512\n"
            f"sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required {login};\n"
            f"ssl.truststore.type=PEM\nssl.truststore.location={secured.pki}/ca.crt\n"
        )
        program = Path(os.environ["KAFKA_HOME"]) / f"bin/kafka-{name}.sh"
        target = ["--bootstrap-server", secured.sasl, "--command-config", tmp_path / "client.properties"]
        command = [program, *target, *line.split()]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
        return done.stdout + done.stderr

    grant = "--add --allow-principal User:bob --producer --topic ord --resource-pattern-type prefixed"
    assert "SaslAuthenticationException" in tool("acls", grant, password="incorrect horse")
    assert "ClusterAuthorizationException" in tool("acls", grant, user="ann")
    assert "Completed" in tool("configs", "--alter --user bob --add-config SCRAM-SHA-512=[password=hunter22]")
    bob = secured.login("bob", password="hunter22")
    assert produce(bob).code() == KafkaError.TOPIC_AUTHORIZATION_FAILED
    tool("acls", grant)
    assert produce(bob) is None
    assert produce(bob, PURGE).code() == KafkaError.TOPIC_AUTHORIZATION_FAILED
    listed = tool("acls", "--list --topic orders --resource-pattern-type match")
    assert "(principal=User:bob, host=*, operation=WRITE, permissionType=ALLOW)" in listed
    tool("acls", grant.replace("--add", "--remove --force"))
    assert produce(bob).code() == KafkaError.TOPIC_AUTHORIZATION_FAILED
    assert secured.marks() == (0, 2)
