//! Who is let in by the port between nodes.

use std::io::Write;
use std::net::TcpStream;
use std::path::Path;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};

use super::{ALL, cluster_id};
use crate::harness::{Broker, Cluster, eventually, free_port, numbered, scratch_dir};

/// The flags for a certificate from a new authority. `trusted` is the file of the one to trust.
fn tls_flags(dir: &Path, name: &str, trusted: &str) -> Vec<String> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let (key, params) = (
        KeyPair::generate().unwrap(),
        CertificateParams::new(["127.0.0.1".into()]),
    );
    let certificate = params.unwrap().signed_by(&key, &authority).unwrap();
    let own = dir.join(format!("{name}.pem"));
    std::fs::write(&own, certificate.pem() + &key.serialize_pem()).unwrap();
    std::fs::write(dir.join(format!("{name}.ca")), authority.pem()).unwrap();
    let files = [
        ("cert", own.clone()),
        ("key", own),
        ("ca", dir.join(trusted)),
    ];
    files
        .map(|(flag, path)| format!("--rpc-tls-{flag}={}", path.display()))
        .into()
}

#[test]
fn under_mutual_tls_only_a_node_with_a_certificate_and_the_clusters_id_gets_in() {
    let home = scratch_dir();
    let ours = tls_flags(home.path(), "ours", "ours.ca");
    let forged = tls_flags(home.path(), "forged", "ours.ca");
    let mut cluster = Cluster::of(ALL.iter().map(|_| Broker::new(&[])));
    cluster
        .nodes
        .values_mut()
        .for_each(|node| node.flags.extend(ours.clone()));
    cluster.restart();
    let topic = cluster.topic("t", 1, &[]);
    topic.send(&numbered(3)).unwrap();
    cluster.in_sync("t", ALL);

    let (member, id) = (
        cluster.peers.split(',').next().unwrap(),
        cluster_id(cluster.any()),
    );
    let refusals = || cluster.any().metric("whittle_peer_refusals_total", "");
    let (join, elsewhere) = (format!("--join={id}"), format!("--join={}", "x".repeat(22)));
    for (tls, flag, cause) in [
        (&ours, "--log-level=info", "a stranger"),
        (&ours, &elsewhere, "another cluster"),
        (&forged, &join, "cannot be used"),
        (&Vec::new(), &join, "it uses TLS"),
    ] {
        let (peers, before) = (format!("{member},4@127.0.0.1:{}", free_port()), refusals());
        let mut outsider = Broker::new(&["--node-id=4", "--peers", &peers, flag]);
        outsider.flags.extend(tls.clone());
        outsider.spawn(outsider.command());
        eventually(cause, || {
            outsider.log().contains(cause) && refusals() > before
        });
        assert!(!outsider.data_dir().join("identity").exists());
    }
    let before = refusals();
    let mut stream = TcpStream::connect(member.split_once('@').unwrap().1).unwrap();
    stream.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    eventually("it is refused", || refusals() > before);
    assert_eq!(cluster.any().metric("whittle_nodes", ""), 3.0);
    assert_eq!(topic.read().len(), 3);
}
