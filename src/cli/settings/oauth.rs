//! The settings of OAUTHBEARER.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::builder::NonEmptyStringValueParser;
use ureq::http::Uri;

use crate::model::{KeySource, OAuthConfig};
use crate::tools::lists::{List, all, list_of};

#[derive(clap::Args)]
pub struct OAuthSettings {
    /// The identity provider's public keys, as a JSON Web Key Set
    #[arg(long, value_name = "FILE")]
    oauth_jwks_file: Option<PathBuf>,
    /// Where the provider publishes those keys
    #[arg(long, value_name = "URL", value_parser = parse_url)]
    oauth_jwks_url: Option<String>,
    /// The authorities that sign that server's certificate, in PEM [default: the system's]
    #[arg(long, value_name = "FILE")]
    oauth_jwks_ca: Option<PathBuf>,
    /// What a token's iss must be [default: anything]
    #[arg(long, value_name = "ISSUER", value_parser = NonEmptyStringValueParser::new())]
    oauth_issuer: Option<String>,
    /// A token's aud must have one of these [default: anything]
    #[arg(long, value_name = "LIST", value_parser = list_of(|it| Ok(it.to_owned())))]
    oauth_audience: Vec<List<String>>,
    /// The claim that names the user
    #[arg(long, value_name = "NAME", default_value = "sub")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    oauth_user_claim: String,
}

impl OAuthSettings {
    pub fn resolve(self, is_offered: bool) -> Result<Option<OAuthConfig>> {
        let audiences = Vec::from_iter(all(&self.oauth_audience).cloned());
        let has_claims = self.oauth_issuer.is_some() || !audiences.is_empty();
        let keys = match (
            self.oauth_jwks_file,
            self.oauth_jwks_url,
            self.oauth_jwks_ca,
        ) {
            (Some(path), None, None) => KeySource::File(path),
            (None, Some(url), authorities) => KeySource::Url(url, authorities),
            (None, None, None) if !is_offered && !has_claims => return Ok(None),
            (None, None, _) => bail!("OAUTHBEARER needs --oauth-jwks-file or --oauth-jwks-url"),
            _ => bail!("--oauth-jwks-file goes without --oauth-jwks-url and --oauth-jwks-ca"),
        };
        ensure!(
            is_offered,
            "a key set is given but unused; add OAUTHBEARER to --sasl-mechanisms"
        );
        Ok(Some(OAuthConfig {
            keys,
            issuer: self.oauth_issuer,
            audiences,
            user_claim: self.oauth_user_claim,
        }))
    }
}

/// Whoever can change the keys on their way can log in as anyone.
fn parse_url(text: &str) -> Result<String, String> {
    let advice = "write https://HOST/PATH, or http:// for a server on loopback";
    let url: Uri = text.trim().parse().map_err(|_| advice)?;
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback());
    match url.scheme_str() {
        _ if url.authority().is_some_and(|it| it.as_str().contains('@')) => {
            Err("a key set is public, so its URL takes no user or password".into())
        }
        Some("https") => Ok(url.to_string()),
        Some("http") if is_loopback => Ok(url.to_string()),
        _ => Err(advice.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_never_cross_a_network_in_the_clear() {
        for good in [
            "https://idp.example/k",
            " http://[::1]:80/k ",
            "http://localhost/k",
        ] {
            assert_eq!(parse_url(good).as_deref(), Ok(good.trim()));
        }
        for bad in [
            "http://idp.example/k",
            "http://localhost@idp.example/",
            "idp.example",
            "/k",
            "",
        ] {
            assert!(parse_url(bad).is_err(), "{bad}");
        }
    }
}
