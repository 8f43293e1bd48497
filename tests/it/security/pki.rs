//! Certificates as people make them, with `openssl`, and a broker that listens with them.

use std::process::Command;

use tempfile::TempDir;

use crate::harness::{BINARY, Broker, free_port, scratch_dir};

/// For `openssl x509 -req`, which writes version 1 without them.
pub const NAMED: &str = "-extfile named";

/// A directory with the authority `ca`, and its certificates `broker` and `app`.
pub struct Pki(TempDir);

impl Pki {
    pub fn new() -> Self {
        let pki = Self(scratch_dir());
        pki.shell(
            "echo subjectAltName=IP:127.0.0.1 > named; echo basicConstraints=CA:FALSE > nameless",
        );
        pki.authority("ca", "P-256");
        for name in ["broker", "app"] {
            pki.issue(name, "P-256", &format!("-subj /CN={name}"), NAMED);
        }
        pki
    }

    pub fn shell(&self, script: &str) {
        let output = Command::new("sh")
            .args(["-ec", script])
            .current_dir(&self.0)
            .output()
            .unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
    }

    pub fn authority(&self, name: &str, curve: &str) {
        self.shell(&format!(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:{curve} -nodes -subj /CN={name} \
             -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.crt"
        ));
    }

    /// Writes `NAME.key` and `NAME.crt`.
    pub fn issue(&self, name: &str, curve: &str, request: &str, signing: &str) {
        self.shell(&format!(
            "openssl req -newkey ec -pkeyopt ec_paramgen_curve:{curve} -nodes -keyout {name}.key {request} |
             openssl x509 -req -CA ca.crt -CAkey ca.key -CAcreateserial -out {name}.crt {signing}"
        ));
    }

    pub fn path(&self, file: &str) -> String {
        self.0.path().join(file).display().to_string()
    }

    /// A broker that has not started, and the address of its `ssl` listener.
    pub fn broker(&self, name: &str, flags: &[&str]) -> (Broker, String) {
        let (mut broker, address) = (Broker::new(flags), format!("127.0.0.1:{}", free_port()));
        broker.flags.extend([
            "--listen".into(),
            format!("{},ssl://{address}", broker.address()),
            format!("--tls-cert={}.crt", self.path(name)),
            format!("--tls-key={}.key", self.path(name)),
            format!("--tls-ca={}", self.path("ca.crt")),
        ]);
        (broker, address)
    }

    /// What `whittle topic list` prints to the holder of a certificate, or its error.
    pub fn list(&self, address: &str, name: &str) -> Result<String, String> {
        let output = Command::new(BINARY)
            .args(["topic", "list", "--bootstrap", address, "--tls-ca=ca.crt"])
            .args([
                format!("--tls-cert={name}.crt"),
                format!("--tls-key={name}.key"),
            ])
            .current_dir(&self.0)
            .output()
            .unwrap();
        match output.status.success() {
            true => Ok(String::from_utf8(output.stdout).unwrap()),
            false => Err(String::from_utf8(output.stderr).unwrap()),
        }
    }
}
