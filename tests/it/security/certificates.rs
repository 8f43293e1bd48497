//! Whom a certificate names, and what becomes of one that the TLS library cannot take.

use std::process::Command;

use kafka_protocol::messages::CreateAclsRequest;

use super::pki::{NAMED, Pki};
use super::{Operation, PASSWORD, Secured, acl};
use crate::harness::{BINARY, Broker, eventually, text};

/// A subject for `openssl`, as Kafka spells it, and with every attribute named.
const SUBJECTS: [[&str; 3]; 4] = [
    [
        "/CN=app/emailAddress=a@b",
        "1.2.840.113549.1.9.1=#1603614062,CN=app",
        "EMAIL=a@b,CN=app",
    ],
    [
        "/serialNumber=42/CN=app",
        "CN=app,2.5.4.5=#13023432",
        "CN=app,SERIALNUMBER=42",
    ],
    ["/CN=a=b;c", r"CN=a\=b\;c", r"CN=a=b\;c"],
    [
        "/DC=x/CN=a#+SN=Lee",
        "CN=a\\#+2.5.4.4=#0c034c6565,DC=x",
        "CN=a#+SN=Lee,DC=x",
    ],
];

fn holders() -> Pki {
    let pki = Pki::new();
    for (at, [subject, ..]) in SUBJECTS.iter().enumerate() {
        pki.issue(
            &at.to_string(),
            "P-256",
            &format!("-multivalue-rdn -subj '{subject}'"),
            NAMED,
        );
    }
    pki
}

fn assert_says(message: &str, cause: &str) {
    assert!(
        message.contains(cause) && message.contains("openssl "),
        "{message}"
    );
}

#[test]
fn an_acl_in_either_spelling_binds_its_subject_and_no_other() {
    const DENY: i8 = 2;
    const ALLOW: i8 = 3;
    let pki = holders();
    let (mut broker, address) = pki.broker("broker", &["--acls", "--super-users=ANONYMOUS"]);
    broker.restart();
    let mut admin = broker.connect();
    for (topic, permission, spelling) in [
        ("allowed-kafka", ALLOW, 1),
        ("allowed-named", ALLOW, 2),
        ("denied-kafka", DENY, 1),
        ("denied-named", DENY, 2),
    ] {
        broker.topic(topic, 1, &[]);
        let entry = |user: &str, permission| {
            let entry = acl((Operation::Describe, (2, topic))).with_permission_type(permission);
            entry.with_principal(text(&format!("User:{user}")))
        };
        let own = SUBJECTS.iter().map(|it| entry(it[spelling], permission));
        let all = own.chain((permission == DENY).then(|| entry("*", ALLOW)));
        let created = admin.call(
            3,
            &CreateAclsRequest::default().with_creations(all.collect()),
        );
        assert!(created.results.iter().all(|it| it.error_code == 0));
    }
    for at in 0..SUBJECTS.len() {
        let seen = pki.list(&address, &at.to_string()).unwrap();
        assert_eq!(seen, "allowed-kafka\nallowed-named\n", "{at}");
    }
    assert_eq!(
        pki.list(&address, "app").unwrap(),
        "denied-kafka\ndenied-named\n"
    );
}

#[test]
fn a_super_user_may_be_in_either_spelling() {
    let pki = holders();
    for spelling in [1, 2] {
        let users = SUBJECTS.map(|it| it[spelling]).join(";") + ";ANONYMOUS;";
        let (mut broker, address) = pki.broker("broker", &["--acls", "--super-users", &users]);
        broker.restart();
        broker.topic("t", 1, &[]);
        for at in 0..SUBJECTS.len() {
            assert_eq!(pki.list(&address, &at.to_string()).unwrap(), "t\n", "{at}");
        }
        assert_eq!(pki.list(&address, "app").unwrap(), "");
    }
}

#[test]
fn a_certificate_or_key_that_cannot_be_loaded_is_refused_with_its_cure() {
    let pki = Pki::new();
    pki.issue("p521", "P-521", "-subj /CN=p521", NAMED);
    pki.shell("cp app.crt locked.crt; openssl pkey -in app.key -aes128 -passout pass:word -out locked.key");
    pki.shell("cp app.key der.key; openssl x509 -in app.crt -outform der -out der.crt");
    pki.shell("cp app.key other.key; cp broker.crt other.crt");
    // Later versions of OpenSSL cannot write version 1.
    pki.shell("cp app.key v1.key");
    std::fs::write(pki.path("v1.crt"), version_1(&pki.path("app.crt"))).unwrap();
    for (name, cause) in [
        ("v1", "X.509 version 1"),
        ("p521", "P-521"),
        ("locked", "not encrypted"),
        ("der", "convert DER"),
        ("other", "no certificate there is for it"),
    ] {
        let (broker, address) = pki.broker(name, &["--dry-run"]);
        let output = broker.command().output().unwrap();
        assert!(!output.status.success());
        assert_says(&String::from_utf8(output.stderr).unwrap(), cause);
        assert_says(&pki.list(&address, name).unwrap_err(), cause);
    }
}

/// The certificate with its version set to 1, which spoils the signature.
fn version_1(path: &str) -> String {
    use base64::Engine;
    use rustls::pki_types::{CertificateDer, pem::PemObject};
    let mut der = CertificateDer::from_pem_file(path).unwrap().to_vec();
    let version = der.windows(5).position(|it| it == b"\xa0\x03\x02\x01\x02");
    der[version.unwrap() + 4] = 0;
    let body = base64::prelude::BASE64_STANDARD.encode(der);
    format!("-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n")
}

#[test]
fn a_certificate_that_only_some_clients_take_is_served_and_explained() {
    let pki = Pki::new();
    pki.issue(
        "nameless",
        "P-256",
        "-subj /CN=127.0.0.1",
        "-extfile nameless",
    );
    for (name, cause) in [
        ("nameless", "no subject alternative name"),
        ("ca", "is a CA's"),
    ] {
        let (mut broker, address) = pki.broker(name, &[]);
        broker.restart();
        assert_says(&broker.log(), cause);
        let message = pki.list(&address, "app").unwrap_err();
        assert_says(&message, cause);

        let cure = message
            .rsplit('`')
            .nth(1)
            .unwrap()
            .replace("DNS:HOST", "IP:127.0.0.1");
        pki.shell(&format!(
            "cp broker.key new.key; {}",
            cure.replace("KEY", "new.key")
        ));
        let (mut cured, address) = pki.broker("new", &[]);
        cured.restart();
        assert_eq!(pki.list(&address, "app"), Ok(String::new()));
    }
}

#[test]
fn the_audit_trail_says_why_a_clients_certificate_is_refused() {
    let pki = Pki::new();
    pki.issue("p521", "P-521", "-subj /CN=p521", NAMED);
    pki.shell("cp app.key v1.key");
    std::fs::write(pki.path("v1.crt"), version_1(&pki.path("app.crt"))).unwrap();
    let (mut broker, address) = pki.broker("broker", &[]);
    broker.restart();
    for (name, cause) in [
        ("v1", "X.509 version 1"),
        ("ca", "is a CA's"),
        ("p521", "P-521"),
    ] {
        pki.shell(&format!("openssl s_client -connect {address} -cert {name}.crt -key {name}.key </dev/null || true"));
        let line = || {
            broker
                .log()
                .lines()
                .find(|it| it.contains(cause))
                .map(str::to_owned)
        };
        eventually(cause, || line().is_some());
        assert_says(&line().unwrap(), "tls_refused");
    }
}

#[test]
fn a_node_says_why_it_refuses_a_peers_certificate() {
    let pki = Pki::new();
    pki.authority("strong", "P-521");
    pki.issue(
        "node",
        "P-256",
        "-subj /CN=node",
        &format!("{NAMED} -CA strong.crt -CAkey strong.key"),
    );
    let [one, two] = [(); 2].map(|()| crate::harness::free_port());
    let peers = format!("1@127.0.0.1:{one},2@127.0.0.1:{two}");
    let nodes = ["1", "2"].map(|id| {
        let mut node = Broker::new(&["--node-id", id, "--peers", &peers]);
        let files = [
            ("cert", "node.crt"),
            ("key", "node.key"),
            ("ca", "strong.crt"),
        ];
        node.flags
            .extend(files.map(|(flag, file)| format!("--rpc-tls-{flag}={}", pki.path(file))));
        node.spawn(node.command());
        node
    });
    let logs = || nodes.each_ref().map(Broker::log).concat();
    eventually("a log says why", || logs().contains("a signature by P-521"));
    assert_says(&logs(), "a signature by P-521");
}

#[test]
fn the_broker_and_its_commands_read_the_same_files() {
    let pki = Pki::new();
    pki.authority("unrelated", "P-256");
    let read = |file| {
        format!(
            "\u{feff}{}",
            std::fs::read_to_string(pki.path(file))
                .unwrap()
                .replace('\n', "\r\n")
        )
    };
    let wide = |text: String| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    for (file, saved) in [
        (
            "broker.crt",
            (read("ca.crt") + &read("broker.crt")).into_bytes(),
        ),
        ("app.crt", wide(read("ca.crt") + &read("app.crt"))),
        ("broker.key", wide(read("broker.key"))),
        ("app.key", read("app.key").into()),
        ("ca.crt", (read("unrelated.crt") + &read("ca.crt")).into()),
        ("password", wide(format!("\u{feff}{PASSWORD}\r\n"))),
    ] {
        std::fs::write(pki.path(file), saved).unwrap();
    }
    let (mut broker, address) = pki.broker("broker", &[]);
    broker.restart();
    broker.topic("t", 1, &[]);
    assert_eq!(pki.list(&address, "app").unwrap(), "t\n");

    let secured = Secured::start(&[]);
    let log_in = || {
        Command::new(BINARY)
            .args(["topic", "list", "--user=eve", "--password-file=~/password"])
            .arg(format!(
                "--bootstrap=SASL_PLAINTEXT://:{},",
                secured.sasl_port
            ))
            .env("HOME", pki.path(""))
            .output()
            .unwrap()
    };
    assert!(log_in().status.success());
    std::fs::write(pki.path("password"), format!("{PASSWORD} \n")).unwrap();
    assert!(
        String::from_utf8(log_in().stderr)
            .unwrap()
            .contains("ends with white space")
    );
}

#[test]
fn renewed_files_are_taken_up_while_the_broker_runs_and_broken_ones_are_not() {
    const EXPIRY: &str = "whittle_tls_certificate_expiry_timestamp_seconds";
    let pki = Pki::new();
    let (mut broker, address) = pki.broker("broker", &[]);
    broker.restart();
    let first_expiry = broker.metric(EXPIRY, "");
    pki.shell("cp app.key broker.key");
    eventually("the log says why", || {
        broker.log().contains("the old ones stay in force")
    });
    pki.list(&address, "app").unwrap();

    pki.shell("cp app.crt old.crt; cp app.key old.key");
    pki.authority("ca", "P-256");
    for name in ["app", "broker"] {
        pki.issue(
            name,
            "P-256",
            &format!("-subj /CN={name}"),
            &format!("{NAMED} -days 90"),
        );
    }
    eventually("the metric follows", || {
        broker.metric(EXPIRY, "") > first_expiry + 86_400.0
    });
    // Successive connections go to different shards.
    eventually("both shards have them", || {
        (0..2).all(|_| pki.list(&address, "app").is_ok())
    });
    assert!(pki.list(&address, "old").is_err());
}

#[test]
fn nodes_find_each_other_once_their_certificate_is_put_right() {
    let pki = Pki::new();
    pki.issue("node", "P-256", "-subj /CN=node", "-extfile nameless");
    let files = [("cert", "node.crt"), ("key", "node.key"), ("ca", "ca.crt")];
    let flags = files.map(|(flag, file)| format!("--rpc-tls-{flag}={}", pki.path(file)));
    let flags = flags.each_ref().map(String::as_str);
    let mut cluster = crate::harness::Cluster::of([Broker::new(&flags), Broker::new(&flags)]);
    for node in cluster.nodes.values_mut() {
        node.spawn(node.command());
    }
    eventually("both have read the bad one", || {
        cluster
            .nodes
            .values()
            .all(|it| it.log().contains("will refuse"))
    });
    pki.issue("node", "P-256", "-subj /CN=node", NAMED);
    cluster.nodes.values_mut().for_each(Broker::await_ready);
}

#[test]
fn tls_connections_are_refused_sooner_than_plain_ones_when_memory_is_short() {
    let pki = Pki::new();
    let (mut broker, address) = pki.broker("broker", &["--memory", "80MiB"]);
    broker.restart();
    let open = |address: &str| {
        Vec::from_iter((0..300).map(|_| std::net::TcpStream::connect(address).unwrap()))
    };
    let plain = open(&broker.address());
    broker.topic("t", 1, &[]);
    assert!(!broker.log().contains("no memory for another connection"));
    drop(plain);
    let secured = open(&address);
    eventually("some are refused", || {
        broker.log().contains("no memory for another connection")
    });
    drop(secured);
    eventually("their memory is free again", || {
        pki.list(&address, "app").is_ok()
    });
}
