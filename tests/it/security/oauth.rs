//! OAUTHBEARER, with keys and signatures that `openssl` makes.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};
use std::{fs, thread};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use kafka_protocol::messages::{MetadataRequest, SaslAuthenticateRequest};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::json;

use super::pki::Pki;
use super::{Operation, Secured, TOPIC, handshake};
use crate::harness::{Broker, Wire, eventually};

/// Makes a key, and has it be the only one in the file `jwks`.
fn rotate_to(pki: &Pki, kid: &str) {
    pki.shell(&format!(
        "openssl genrsa -out {kid}.pem 2048; openssl rsa -in {kid}.pem -noout -modulus > modulus"
    ));
    let hex = fs::read_to_string(pki.path("modulus")).unwrap();
    let digits = hex
        .trim()
        .strip_prefix("Modulus=")
        .unwrap()
        .as_bytes()
        .chunks(2);
    let bytes = digits.map(|it| u8::from_str_radix(str::from_utf8(it).unwrap(), 16).unwrap());
    let n = BASE64.encode(Vec::from_iter(bytes));
    let keys = json!({"keys": [{"kty": "RSA", "kid": kid, "use": "sig", "n": n, "e": "AQAB"}]});
    fs::write(pki.path("jwks"), format!("{keys:#}")).unwrap();
}

fn token(pki: &Pki, kid: &str, audience: &str, seconds: u64) -> String {
    let now = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap()
        .as_secs();
    let claims = json!({"sub": "7", "name": "eve", "aud": audience, "exp": now + seconds});
    let parts = [json!({"alg": "RS256", "kid": kid}), claims];
    let signed = parts.map(|it| BASE64.encode(it.to_string())).join(".");
    pki.shell(&format!(
        "printf %s {signed} | openssl dgst -sha256 -sign {kid}.pem > signature"
    ));
    format!(
        "{signed}.{}",
        BASE64.encode(fs::read(pki.path("signature")).unwrap())
    )
}

/// Gives the session's lifetime, or the refusal.
fn log_in(wire: &mut Wire, token: &str) -> Result<i64, String> {
    assert_eq!(wire.call(1, &handshake("OAUTHBEARER")).error_code, 0);
    let message = format!("n,,\x01auth=Bearer {token}\x01\x01");
    let response = wire.call(
        2,
        &SaslAuthenticateRequest::default().with_auth_bytes(message.into()),
    );
    match response.error_code {
        0 => Ok(response.session_lifetime_ms),
        _ => Err(response.error_message.unwrap().to_string()),
    }
}

fn start(flags: &[&str]) -> Secured {
    let common = [
        "--sasl-mechanisms=OAUTHBEARER",
        "--oauth-audience=kafka",
        "--oauth-user-claim=name",
        "--log-level=info,whittle=trace",
    ];
    Secured::start(&[&common, flags].concat())
}

#[test]
fn a_token_logs_its_user_in_until_it_expires_or_its_key_is_withdrawn() {
    let pki = Pki::new();
    rotate_to(&pki, "old");
    let as_notepad_saves = fs::read_to_string(pki.path("jwks"))
        .unwrap()
        .replace('\n', "\r\n");
    fs::write(pki.path("jwks"), format!("\u{feff}{as_notepad_saves}")).unwrap();
    let mut secured = start(&["--oauth-jwks-file", &pki.path("jwks")]);
    secured.set_acls(&[(Operation::Describe, TOPIC)], &[]);
    let (mut wire, old) = (secured.stranger(), token(&pki, "old", "kafka", 3600));
    assert!((3_000_000..=3_600_000).contains(&log_in(&mut wire, &old).unwrap()));
    assert_eq!(
        [TOPIC.1, "other"].map(|it| wire.describe(it).error_code),
        [0, 29]
    );
    let refusal = log_in(&mut secured.stranger(), &token(&pki, "old", "web", 3600));
    assert!(refusal.unwrap_err().contains("another audience"));

    rotate_to(&pki, "new");
    assert_eq!(log_in(&mut wire, &token(&pki, "new", "kafka", 0)), Ok(1000));
    assert!(
        log_in(&mut secured.stranger(), &old)
            .unwrap_err()
            .contains("not signed with a key")
    );
    eventually("the session is over", || {
        wire.send(12, &MetadataRequest::default());
        wire.receive_body::<MetadataRequest>(12).is_err()
    });

    fs::write(pki.path("jwks"), "{").unwrap();
    eventually("the log says why", || {
        secured.broker.log().contains("a list of `keys`")
    });
    log_in(&mut secured.stranger(), &token(&pki, "new", "kafka", 3600)).unwrap();
    assert!(!secured.broker.log().contains(&old[old.len() - 20..]));
    secured.broker.kill();
    (secured.broker.flags).retain(|flag| !flag.starts_with("--bootstrap"));
    let refusal = secured.broker.command().output().unwrap();
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("cannot use the key set"));
}

/// Serves the file `jwks` on loopback with the certificate `broker`, and gives its URL.
fn provider(pki: &Pki) -> String {
    let chain = vec![CertificateDer::from_pem_file(pki.path("broker.crt")).unwrap()];
    let key = PrivateKeyDer::from_pem_file(pki.path("broker.key")).unwrap();
    #[expect(deprecated, reason = "ring has no post-quantum key exchange")]
    let config = rustls::ServerConfig::builder().with_no_client_auth();
    let config = Arc::new(config.with_single_cert(chain, key).unwrap());
    let (listener, file) = (TcpListener::bind("127.0.0.1:0").unwrap(), pki.path("jwks"));
    let url = format!("https://{}/keys", listener.local_addr().unwrap());
    let answer = move |socket: TcpStream| -> std::io::Result<()> {
        let tls = rustls::ServerConnection::new(config.clone()).unwrap();
        let mut stream = rustls::StreamOwned::new(tls, socket);
        for line in BufReader::new(Read::by_ref(&mut stream)).lines() {
            if line?.is_empty() {
                break;
            }
        }
        let (status, body) = fs::read_to_string(&file).map_or((503, String::new()), |it| (200, it));
        write!(
            stream,
            "HTTP/1.1 {status} X\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )?;
        stream.flush()
    };
    thread::spawn(move || {
        listener
            .incoming()
            .take(50)
            .flatten()
            .for_each(|it| drop(answer(it)))
    });
    url
}

#[test]
fn a_provider_that_is_down_at_first_is_asked_again_for_each_new_key() {
    let pki = Pki::new();
    let url = provider(&pki);
    let secured = start(&[
        "--oauth-jwks-url",
        &url,
        "--oauth-jwks-ca",
        &pki.path("ca.crt"),
    ]);
    eventually("the log says why", || {
        secured.broker.log().contains("status: 503")
    });
    for kid in ["first", "second"] {
        rotate_to(&pki, kid);
        log_in(&mut secured.stranger(), &token(&pki, kid, "kafka", 3600)).unwrap();
    }

    pki.authority("unrelated", "P-256");
    let wary = start(&[
        "--oauth-jwks-url",
        &url,
        "--oauth-jwks-ca",
        &pki.path("unrelated.crt"),
    ]);
    assert!(log_in(&mut wary.stranger(), &token(&pki, "second", "kafka", 3600)).is_err());
    assert!(wary.broker.log().contains("certificate"));
}

#[test]
fn settings_that_would_check_no_token_are_refused() {
    for (flag, advice) in [
        ("--sasl-mechanisms=OAUTHBEARER", "needs --oauth-jwks-file"),
        ("--oauth-jwks-url=http://127.0.0.1:1/", "add OAUTHBEARER"),
    ] {
        let refusal = Broker::new(&[flag, "--dry-run"])
            .command()
            .output()
            .unwrap();
        assert!(
            String::from_utf8_lossy(&refusal.stderr).contains(advice),
            "{refusal:?}"
        );
    }
}
