//! Logging in with SASL: PLAIN (RFC 4616) and SCRAM (RFC 5802).

use std::num::NonZeroU32;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::Bytes;
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};
use ring::{digest, hmac, pbkdf2};

use super::connection::Connection;
use super::{ClientError, Result, check};

/// Far above what brokers allow, and low enough that a wrong number cannot hang the client.
const MAX_ITERATIONS: u32 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Mechanism {
    Plain,
    #[value(name = "scram-sha-256")]
    ScramSha256,
    #[value(name = "scram-sha-512")]
    ScramSha512,
}

#[derive(Clone)]
pub struct Credentials {
    pub mechanism: Mechanism,
    pub user: String,
    pub password: String,
}

impl Mechanism {
    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAIN",
            Self::ScramSha256 => "SCRAM-SHA-256",
            Self::ScramSha512 => "SCRAM-SHA-512",
        }
    }

    /// SCRAM's salted password.
    pub(super) fn stretch(self, password: &str, salt: &[u8], iterations: NonZeroU32) -> Vec<u8> {
        let (algorithm, mut salted) = match self {
            Self::ScramSha512 => (pbkdf2::PBKDF2_HMAC_SHA512, vec![0; 64]),
            _ => (pbkdf2::PBKDF2_HMAC_SHA256, vec![0; 32]),
        };
        pbkdf2::derive(
            algorithm,
            iterations,
            salt,
            password.as_bytes(),
            &mut salted,
        );
        salted
    }
}

pub fn log_in(connection: &mut Connection, credentials: &Credentials) -> Result<()> {
    let name = credentials.mechanism.name();
    let offer = connection.call(&SaslHandshakeRequest::default().with_mechanism(name.into()))?;
    check(offer.error_code, None, || {
        let offered = &offer.mechanisms;
        format!("the listener does not take {name}; it offers {offered:?}")
    })?;
    let mut exchange = |message: String| {
        let request = SaslAuthenticateRequest::default().with_auth_bytes(Bytes::from(message));
        let reply = connection.call(&request)?;
        check(reply.error_code, reply.error_message.as_deref(), || {
            "the user name or password is wrong".into()
        })?;
        Ok(String::from_utf8_lossy(&reply.auth_bytes).into_owned())
    };
    if credentials.mechanism == Mechanism::Plain {
        let Credentials { user, password, .. } = credentials;
        return exchange(format!("\0{user}\0{password}")).map(drop);
    }
    let nonce = uuid::Uuid::new_v4().simple().to_string();
    scram(credentials, &nonce, exchange)
}

fn scram(
    credentials: &Credentials,
    nonce: &str,
    mut exchange: impl FnMut(String) -> Result<String>,
) -> Result<()> {
    let mac = match credentials.mechanism {
        Mechanism::ScramSha512 => hmac::HMAC_SHA512,
        _ => hmac::HMAC_SHA256,
    };
    let sign = |key: &[u8], text: &str| hmac::sign(&hmac::Key::new(mac, key), text.as_bytes());
    let user = credentials.user.replace('=', "=3D").replace(',', "=2C");
    let first = format!("n={user},r={nonce}");
    let challenge = exchange(format!("n,,{first}"))?;
    let field = |name| challenge.split(',').find_map(|f| f.strip_prefix(name));
    let (Some(nonce), Some(salt), Some(iterations)) = (
        field("r=").filter(|joined| joined.starts_with(nonce)),
        field("s=").and_then(|salt| BASE64.decode(salt).ok()),
        field("i=")
            .and_then(|count| count.parse::<NonZeroU32>().ok())
            .filter(|count| count.get() <= MAX_ITERATIONS),
    ) else {
        let message = "the broker's SCRAM challenge is malformed";
        return Err(ClientError::Failed(message.into()));
    };
    let salted = (credentials.mechanism).stretch(&credentials.password, &salt, iterations);
    let last = format!("c=biws,r={nonce}");
    let transcript = format!("{first},{challenge},{last}");
    let client_key = sign(&salted, "Client Key");
    let stored_key = digest::digest(mac.digest_algorithm(), client_key.as_ref());
    let signature = sign(stored_key.as_ref(), &transcript);
    let proof = client_key.as_ref().iter().zip(signature.as_ref());
    let proof: Vec<u8> = proof.map(|(key, signature)| key ^ signature).collect();
    let verdict = exchange(format!("{last},p={}", BASE64.encode(proof)))?;
    let expected = sign(sign(&salted, "Server Key").as_ref(), &transcript);
    if verdict.split(',').next() != Some(&format!("v={}", BASE64.encode(expected))) {
        let message = "the broker did not prove that it knows the password";
        return Err(ClientError::Failed(message.into()));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays the example of RFC 7677, with this last word from the server.
    fn log_in_with(verdict: &str) -> (Result<()>, Vec<String>) {
        let credentials = Credentials {
            mechanism: Mechanism::ScramSha256,
            user: "user".into(),
            password: "pencil".into(),
        };
        let challenge = "r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096";
        let mut sent = Vec::new();
        let outcome = scram(&credentials, "rOprNGfwEbeRWgbNEkqO", |message| {
            sent.push(message);
            Ok([challenge, verdict][sent.len() - 1].into())
        });
        (outcome, sent)
    }

    #[test]
    fn scram_gives_the_proof_of_the_standards_example() {
        let (outcome, sent) = log_in_with("v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
        outcome.unwrap();
        assert!(sent[1].ends_with("p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ="));
    }

    #[test]
    fn a_broker_that_does_not_know_the_password_is_refused() {
        let error = log_in_with("v=AAAA").0.unwrap_err();
        assert!(error.to_string().contains("did not prove"));
    }
}
