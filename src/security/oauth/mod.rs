//! OAUTHBEARER (RFC 7628): a client shows a JSON Web Token that its identity provider has signed.

mod key_set;
mod signatures;

use std::time::Duration;

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Validation, decode, decode_header, get_current_timestamp};
use serde_json::Value;

pub use self::key_set::KeySet;
use super::Rejection;
use crate::model::OAuthConfig;

/// How far the provider's clock may be from the broker's, as in Kafka.
const CLOCK_SKEW_SECONDS: u64 = 30;
const LONGEST_SESSION_SECONDS: u64 = 366 * 24 * 60 * 60;
/// A token that names no key is tried against this many.
const MAX_KEYS_TRIED: usize = 8;

const MALFORMED: &str = "the message holds no JSON Web Token";
/// The provider may have made a new key since its set was read.
pub const UNKNOWN_KEY: &str = "the token is not signed with a key of the provider's set";

/// Whom a token names, and for how much longer.
#[derive(Debug, PartialEq)]
pub struct Bearer {
    pub user: String,
    pub lifetime: Duration,
}

fn refusal(cause: &'static str) -> Rejection {
    Rejection { user: None, cause }
}

/// Checks a client's one message. Its extensions are ignored.
pub fn check_bearer(
    message: &[u8],
    config: &OAuthConfig,
    keys: &KeySet,
) -> Result<Bearer, Rejection> {
    let (acting_as, token) = parse(message).ok_or(refusal(MALFORMED))?;
    let claims = verify(token, config, keys).map_err(refusal)?;
    let user = claims[&config.user_claim].as_str();
    // Either of the last two would get the ACLs of others.
    let user = user.filter(|user| !["", "*", "ANONYMOUS"].contains(user));
    let user = user.ok_or(refusal("the token names no user"))?.to_owned();
    if acting_as.is_some_and(|other| other != user) {
        let (user, cause) = (
            Some(user),
            "the authorization id differs from the token's user",
        );
        return Err(Rejection { user, cause });
    }
    let expiry = claims["exp"].as_f64().unwrap_or_default() as u64;
    let left = expiry.saturating_sub(get_current_timestamp());
    let lifetime = Duration::from_secs(left.clamp(1, LONGEST_SESSION_SECONDS));
    Ok(Bearer { user, lifetime })
}

/// The authorization id, if there is one, and the token.
fn parse(message: &[u8]) -> Option<(Option<String>, &str)> {
    let mut fields = str::from_utf8(message).ok()?.split('\x01');
    let acting_as = match fields.next()?.strip_prefix("n,")?.strip_suffix(',')? {
        "" => None,
        id => Some(
            id.strip_prefix("a=")?
                .replace("=2C", ",")
                .replace("=3D", "="),
        ),
    };
    let (scheme, token) = fields
        .find_map(|it| it.strip_prefix("auth="))?
        .split_once(' ')?;
    scheme
        .eq_ignore_ascii_case("bearer")
        .then(|| (acting_as, token.trim()))
}

fn verify(token: &str, config: &OAuthConfig, keys: &KeySet) -> Result<Value, &'static str> {
    signatures::install();
    let header = decode_header(token).map_err(|_| MALFORMED)?;
    let mut validation = Validation::new(header.alg);
    (validation.leeway, validation.validate_nbf) = (CLOCK_SKEW_SECONDS, true);
    validation.validate_aud = !config.audiences.is_empty();
    if validation.validate_aud {
        validation.set_audience(&config.audiences);
        validation.required_spec_claims.insert("aud".into());
    }
    if let Some(issuer) = &config.issuer {
        validation.set_issuer(&[issuer]);
        validation.required_spec_claims.insert("iss".into());
    }
    let mut cause = UNKNOWN_KEY;
    for key in keys.candidates(&header).take(MAX_KEYS_TRIED) {
        let error = match decode(token, key, &validation) {
            Ok(verified) => return Ok(verified.claims),
            Err(error) => error,
        };
        return Err(match error.kind() {
            ErrorKind::InvalidSignature => {
                cause = header
                    .kid
                    .as_ref()
                    .map_or(UNKNOWN_KEY, |_| "the token's signature is wrong");
                continue;
            }
            ErrorKind::ExpiredSignature => "the token has expired",
            ErrorKind::ImmatureSignature => "the token is not valid yet",
            ErrorKind::InvalidIssuer => "the token is from another issuer",
            ErrorKind::InvalidAudience => "the token is for another audience",
            ErrorKind::MissingRequiredClaim(_) => {
                "the token lacks its expiry, its issuer or its audience"
            }
            _ => MALFORMED,
        });
    }
    Err(cause)
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
    use ring::hmac;
    use ring::signature::{Ed25519KeyPair, KeyPair};
    use serde_json::json;

    use super::*;
    use crate::model::KeySource;

    fn key(seed: u8) -> Ed25519KeyPair {
        Ed25519KeyPair::from_seed_unchecked(&[seed; 32]).unwrap()
    }

    fn token(header: Value, edits: Value, sign: impl Fn(&[u8]) -> Vec<u8>) -> String {
        let now = get_current_timestamp();
        let mut claims =
            json!({"sub": "ann", "iss": "idp", "aud": ["x", "kafka"], "exp": now + 600});
        let fields = claims.as_object_mut().unwrap();
        fields.extend(edits.as_object().unwrap().clone());
        fields.retain(|_, value| !value.is_null());
        let signed = [header, claims]
            .map(|it| BASE64.encode(it.to_string()))
            .join(".");
        format!("{signed}.{}", BASE64.encode(sign(signed.as_bytes())))
    }

    fn signed_by(seed: u8, kid: Option<&str>, edits: Value) -> String {
        let sign = |text: &[u8]| key(seed).sign(text).as_ref().to_vec();
        token(json!({"alg": "EdDSA", "kid": kid}), edits, sign)
    }

    fn check(header: &str, token: &str) -> Result<Bearer, &'static str> {
        let public = |seed| BASE64.encode(key(seed).public_key());
        let keys = json!({"keys": [
            {"kty": "OKP", "crv": "Ed25519", "kid": "a", "x": public(1)},
            {"kty": "OKP", "crv": "Ed25519", "kid": "b", "x": public(2), "alg": "EdDSA"},
            {"kty": "OKP", "crv": "Ed25519", "kid": "enc", "x": public(3), "use": "enc"},
            {"kty": "oct", "kid": "shared", "k": BASE64.encode("secret")},
            {"kty": "future"},
        ]});
        let config = OAuthConfig {
            keys: KeySource::File("unused".into()),
            issuer: Some("idp".into()),
            audiences: vec!["kafka".into()],
            user_claim: "sub".into(),
        };
        let message = format!("{header}\x01auth=Bearer {token}\x01a=b\x01\x01");
        let keys = KeySet::parse(&keys.to_string()).unwrap();
        check_bearer(message.as_bytes(), &config, &keys).map_err(|it| it.cause)
    }

    #[test]
    fn a_token_names_its_user_until_it_expires() {
        for (header, kid) in [("n,,", Some("b")), ("n,a=ann,", None)] {
            let bearer = check(header, &signed_by(2, kid, json!({}))).unwrap();
            assert_eq!(bearer.user, "ann");
            assert!((300..=600).contains(&bearer.lifetime.as_secs()));
        }
        let refusal = check("n,a=admin,", &signed_by(1, None, json!({})));
        assert!(refusal.unwrap_err().contains("authorization id"));
    }

    #[test]
    fn each_claim_is_checked() {
        let now = get_current_timestamp();
        for (edits, cause) in [
            (json!({"exp": now - 60}), "has expired"),
            (json!({"nbf": now + 600}), "not valid yet"),
            (json!({"iss": "other"}), "another issuer"),
            (json!({"aud": "other"}), "another audience"),
            (json!({"exp": null}), "lacks"),
            (json!({"iss": null}), "lacks"),
            (json!({"aud": null}), "lacks"),
            (json!({"sub": null}), "no user"),
            (json!({"sub": "ANONYMOUS"}), "no user"),
        ] {
            let found = check("n,,", &signed_by(1, Some("a"), edits)).unwrap_err();
            assert!(found.contains(cause), "{found}");
        }
    }

    #[test]
    fn only_a_signature_by_one_of_the_providers_public_keys_counts() {
        let by_secret = |kid, secret: &[u8]| {
            let key = hmac::Key::new(hmac::HMAC_SHA256, secret);
            let sign = |text: &[u8]| hmac::sign(&key, text).as_ref().to_vec();
            token(json!({"alg": "HS256", "kid": kid}), json!({}), sign)
        };
        for token in [
            signed_by(2, Some("a"), json!({})),
            signed_by(3, Some("enc"), json!({})),
            signed_by(4, None, json!({})),
            by_secret("shared", b"secret"),
            by_secret("a", key(1).public_key().as_ref()),
            token(json!({"alg": "none"}), json!({}), |_| Vec::new()),
        ] {
            assert!(check("n,,", &token).is_err(), "{token}");
        }
        let good = signed_by(1, Some("a"), json!({}));
        for at in 0..good.len() {
            let shortened = [&good[..at], &good[at + 1..]].concat();
            assert!(check("n,,", &shortened).is_err(), "{at}");
        }
    }
}
