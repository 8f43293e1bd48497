//! Certificates and keys in PEM files, for the broker and for its client.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use webpki::EndEntityCert;

use super::remedy::{self, NEW_KEY};
use super::tls_provider;
use crate::model::TextFile;

/// The parser passes over a block that does not start its line. Joining files leaves a byte-order
/// mark or the previous block's end there, and pasting leaves an indent.
fn read(path: &Path) -> Result<String> {
    let file = TextFile::read(path).with_context(|| format!("cannot read {path:?}"))?;
    let text = file.lossy().replace(['\u{feff}', '\u{fffd}', '\0'], "");
    let text = text.replace('\u{a0}', " ");
    let text = text.replace("----------BEGIN", "-----\n-----BEGIN");
    Ok(text.lines().flat_map(|line| [line.trim(), "\n"]).collect())
}

/// At least one, and every one that the file holds.
pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let text = read(path)?;
    let lines = (1..).zip(text.lines());
    for (number, line) in lines.filter(|(_, line)| !line.starts_with('#')) {
        let cure = match line {
            "-----BEGIN TRUSTED CERTIFICATE-----" | "-----BEGIN X509 CERTIFICATE-----" => {
                "convert it with `openssl x509 -in FILE -out plain.crt`"
            }
            "-----BEGIN PKCS7-----" => {
                "convert it with `openssl pkcs7 -print_certs -in FILE -out plain.crt`"
            }
            "-----BEGIN CERTIFICATE-----" => continue,
            _ if line.contains("BEGIN CERTIFICATE") && !line.contains("REQUEST") => {
                "put -----BEGIN CERTIFICATE----- on a line of its own"
            }
            _ => continue,
        };
        bail!("{path:?}, line {number}: this is not a plain certificate in PEM; {cure}");
    }
    // The parser's own errors may quote a line of a key.
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text.as_bytes()).collect();
    let found = found.map_err(|_| anyhow!("{path:?} is not valid PEM: a block is damaged"))?;
    ensure!(
        !found.is_empty(),
        "{path:?} holds no certificate in PEM; convert DER with \
         `openssl x509 -inform der -in FILE -out plain.crt`, or PKCS #12 with \
         `openssl pkcs12 -in FILE -nokeys -out plain.crt`"
    );
    Ok(found)
}

/// A key, and its certificate followed by that certificate's issuers, whatever the file's order.
pub fn read_identity(certificate: &Path, key: &Path) -> Result<Arc<CertifiedKey>> {
    let mut chain = read_certificates(certificate)?;
    let secret = PrivateKeyDer::from_pem_slice(read(key)?.as_bytes()).map_err(|_| {
        anyhow!(
            "{key:?} holds no private key in PEM that is not encrypted; \
             decrypt or convert it with `openssl pkey -in FILE -out plain.key`, or PKCS #12 with \
             `openssl pkcs12 -in FILE -nocerts -nodes -out plain.key`"
        )
    })?;
    let signer = tls_provider().key_provider.load_private_key(secret);
    let signer = signer.map_err(|_| anyhow!("cannot use the key in {key:?}: {NEW_KEY}"))?;
    let public = signer.public_key().context("the key has no public half")?;
    // By its bytes, so that a certificate which the library cannot parse is found too.
    let has_key = |it: &CertificateDer| it.windows(public.len()).any(|part| *part == *public);
    let own = chain.iter().position(has_key).with_context(|| {
        format!(
            "cannot use {key:?} as the key of {certificate:?}: no certificate there is for it; \
             compare `openssl pkey -pubout -in KEY` with `openssl x509 -pubkey -noout -in CERT`"
        )
    })?;
    chain[..=own].rotate_right(1);
    put_issuers_in_order(&mut chain);
    let identity = CertifiedKey::new(chain, signer);
    identity.keys_match().map_err(|error| {
        let cause = remedy::explain(&error);
        anyhow!("cannot use the certificate in {certificate:?}: {cause}")
    })?;
    Ok(Arc::new(identity))
}

/// Some clients of TLS 1.2 want each certificate to be followed by its issuer's.
fn put_issuers_in_order(chain: &mut [CertificateDer]) {
    for next in 1..chain.len() {
        let Ok(last) = EndEntityCert::try_from(&chain[next - 1]) else {
            return;
        };
        let is_issuer =
            |it| EndEntityCert::try_from(it).is_ok_and(|it| it.subject() == last.issuer());
        if let Some(at) = chain[next..].iter().position(is_issuer) {
            chain[next..=next + at].rotate_right(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

    use super::*;

    fn saved(bytes: impl AsRef<[u8]>) -> tempfile::TempPath {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        std::fs::write(&path, bytes).unwrap();
        path
    }

    /// A leaf, an intermediate and a root.
    fn chain() -> [CertifiedIssuer<'static, KeyPair>; 3] {
        let named = |name| {
            let mut params = CertificateParams::default();
            params.distinguished_name.push(DnType::CommonName, name);
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            params
        };
        let key = || KeyPair::generate().unwrap();
        let root = CertifiedIssuer::self_signed(named("root"), key()).unwrap();
        let middle = CertifiedIssuer::signed_by(named("middle"), key(), &root).unwrap();
        let leaf = CertifiedIssuer::signed_by(named("leaf"), key(), &middle).unwrap();
        [leaf, middle, root]
    }

    #[test]
    fn a_bundle_loses_no_certificate_however_it_was_joined() {
        let [first, second, _] = chain();
        let (a, b) = (first.pem(), second.pem());
        let wide = |text: &str| -> Vec<u8> {
            let marked = format!("\u{feff}{text}");
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect()
        };
        let indented = format!("{a}{b}").replace('\n', "\n    ");
        for (at, bundle) in [
            format!("\u{feff}{a}\u{feff}{b}").into_bytes(),
            format!("{}{b}", a.trim_end()).into(),
            format!("{}\u{feff}{b}", a.trim_end()).into(),
            format!("{a}# {}\n{b}", a.replace('\n', "\n# ")).into(),
            indented.into(),
            [wide(&a), wide(&b)].concat(),
            [a.as_bytes(), &wide(&b)].concat(),
            [a.as_bytes(), b"friendlyName: Z\xfcrich\n", b.as_bytes()].concat(),
        ]
        .iter()
        .enumerate()
        {
            let found = read_certificates(&saved(bundle)).unwrap();
            assert_eq!(found, [first.der().clone(), second.der().clone()], "{at}");
        }
    }

    #[test]
    fn a_certificate_in_another_form_is_not_passed_over() {
        let [one, ..] = chain();
        let pem = one.pem();
        let labelled = |label| format!("{pem}{}", pem.replace("CERTIFICATE", label)).into_bytes();
        for (file, cure) in [
            (labelled("TRUSTED CERTIFICATE"), "openssl x509 -in"),
            (labelled("PKCS7"), "openssl pkcs7"),
            (format!("{pem}> {pem}").into(), "a line of its own"),
            (one.der().to_vec(), "openssl x509 -inform der"),
        ] {
            let error = read_certificates(&saved(file)).unwrap_err().to_string();
            assert!(error.contains(cure), "{error}");
        }
    }

    #[test]
    fn a_chain_is_put_in_order() {
        let chain = chain();
        let key = saved(chain[0].key().serialize_pem());
        for order in [
            [0, 1, 2],
            [0, 2, 1],
            [1, 0, 2],
            [1, 2, 0],
            [2, 0, 1],
            [2, 1, 0],
        ] {
            let file = saved(order.map(|at| chain[at].pem()).concat());
            let found = &read_identity(&file, &key).unwrap().cert;
            assert_eq!(*found, chain.each_ref().map(|it| it.der().clone()));
        }
    }
}
