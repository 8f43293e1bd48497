//! Loads certificates and keys, and makes rustls's configuration for either end of a connection.

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result};
use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::ext::pkix::{BasicConstraints, SubjectAltName};

use crate::model::{ClientCertificates, TlsFiles};
use crate::tls::{read_certificates, read_identity, remedy, tls_provider};

/// Sessions are never resumed: rustls keeps them behind a lock that all shards would share.
pub struct TlsIdentity {
    own: Arc<CertifiedKey>,
    authorities: Arc<RootCertStore>,
    provider: Arc<CryptoProvider>,
    /// When the broker's own certificate expires.
    pub not_after: SystemTime,
}

impl TlsIdentity {
    pub fn load(files: &TlsFiles) -> Result<Self> {
        let path = &files.certificate;
        let own = read_identity(path, &files.key)?;
        let leaf = Certificate::from_der(own.end_entity_cert()?)
            .with_context(|| format!("cannot read the certificate in {path:?}"))?;
        let leaf = leaf.tbs_certificate();
        // OpenSSL and Java take these, so they must not stop a broker whose clients use those.
        let is_nameless = matches!(leaf.get_extension::<SubjectAltName>(), Ok(None));
        let is_authority =
            matches!(leaf.get_extension::<BasicConstraints>(), Ok(Some((_, it))) if it.ca);
        for (applies, remedy) in [
            (is_nameless, remedy::NO_NAMES),
            (is_authority, remedy::AUTHORITY_AS_LEAF),
        ] {
            if applies {
                tracing::warn!(
                    "other nodes, whittle's commands and some clients will refuse {path:?}: {remedy}"
                );
            }
        }
        let mut authorities = RootCertStore::empty();
        if let Some(path) = &files.authorities {
            for authority in read_certificates(path)? {
                let added = authorities.add(authority);
                added.with_context(|| format!("cannot use a certificate in {path:?}"))?;
            }
        }
        Ok(Self {
            not_after: leaf.validity().not_after.to_system_time(),
            own,
            authorities: Arc::new(authorities),
            provider: tls_provider(),
        })
    }

    pub fn server(&self, clients: ClientCertificates) -> Result<Arc<ServerConfig>> {
        let verifier = WebPkiClientVerifier::builder_with_provider(
            self.authorities.clone(),
            self.provider.clone(),
        );
        let verifier = match clients {
            ClientCertificates::None => WebPkiClientVerifier::no_client_auth(),
            ClientCertificates::Requested => verifier.allow_unauthenticated().build()?,
            ClientCertificates::Required => verifier.build()?,
        };
        let mut config = ServerConfig::builder_with_provider(self.provider.clone())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(self.own.clone())));
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config))
    }

    /// For connecting to a peer with mutual TLS: trusts only the authorities, and shows the
    /// broker's own certificate.
    pub fn client(&self) -> Result<Arc<ClientConfig>> {
        let mut config = ClientConfig::builder_with_provider(self.provider.clone())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(self.authorities.clone())
            .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(self.own.clone())));
        config.resumption = Resumption::disabled();
        Ok(Arc::new(config))
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
    use rustls::{ClientConnection, Connection, ServerConnection};

    use super::*;
    use crate::security::{Principal, certificate_principal};

    struct Authority {
        issuer: CertifiedIssuer<'static, KeyPair>,
        home: tempfile::TempDir,
    }

    impl Authority {
        fn new() -> Self {
            let mut own = CertificateParams::default();
            own.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            let issuer = CertifiedIssuer::self_signed(own, KeyPair::generate().unwrap()).unwrap();
            let home = tempfile::tempdir().unwrap();
            std::fs::write(home.path().join("ca"), issuer.pem()).unwrap();
            Self { issuer, home }
        }

        fn issue(&self, name: &str, last_year: i32) -> TlsFiles {
            let mut params = CertificateParams::new(["localhost".into()]).unwrap();
            params.distinguished_name = rcgen::DistinguishedName::new();
            params
                .distinguished_name
                .push(DnType::OrganizationName, "Acme, Inc");
            params.distinguished_name.push(DnType::CommonName, name);
            params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
            let key = KeyPair::generate().unwrap();
            let pem = params.signed_by(&key, &self.issuer).unwrap().pem();
            let files = TlsFiles {
                certificate: self.home.path().join(name),
                key: self.home.path().join(format!("{name}.key")),
                authorities: Some(self.home.path().join("ca")),
            };
            let as_notepad_saves = format!("\u{feff}{}", pem.replace('\n', "\r\n"));
            std::fs::write(&files.certificate, as_notepad_saves).unwrap();
            std::fs::write(&files.key, key.serialize_pem()).unwrap();
            files
        }
    }

    /// Shakes hands in memory, and gives the client's principal.
    fn handshake(server: &TlsFiles, client: &TlsFiles) -> Result<Option<Principal>> {
        let server = TlsIdentity::load(server)?.server(ClientCertificates::Required)?;
        let client = TlsIdentity::load(client)?.client()?;
        let mut server = Connection::from(ServerConnection::new(server)?);
        let mut client = Connection::from(ClientConnection::new(client, "localhost".try_into()?)?);
        let pass = |from: &mut Connection, to: &mut Connection| {
            let mut wire = Vec::new();
            from.write_tls(&mut wire)?;
            if !wire.is_empty() {
                to.read_tls(&mut &wire[..])?;
            }
            anyhow::Ok(to.process_new_packets().map(drop)?)
        };
        while server.is_handshaking() {
            pass(&mut client, &mut server)?;
            pass(&mut server, &mut client)?;
        }
        Ok(certificate_principal(
            &server.peer_certificates().unwrap()[0],
        ))
    }

    #[test]
    fn only_a_current_certificate_of_the_authority_names_a_principal() {
        let (ours, theirs) = (Authority::new(), Authority::new());
        let broker = ours.issue("broker", 2999);
        let principal = handshake(&broker, &ours.issue("app", 2999)).unwrap();
        assert_eq!(principal.unwrap().name(), r"User:CN=app,O=Acme\, Inc");
        let expired = handshake(&broker, &ours.issue("old", 2001)).unwrap_err();
        assert!(expired.to_string().contains("expired"), "{expired}");
        let mut stranger = theirs.issue("app", 2999);
        stranger.authorities = broker.authorities.clone();
        assert!(handshake(&broker, &stranger).is_err());
    }

    #[test]
    fn files_that_do_not_belong_together_are_named() {
        let authority = Authority::new();
        let (one, other) = (authority.issue("one", 2999), authority.issue("other", 2999));
        for (certificate, key, expected) in [
            (&one.certificate, &other.key, "other.key\" as the key of"),
            (&one.key, &one.key, "one.key\" holds no certificate"),
            (
                &one.certificate,
                &one.certificate,
                "one\" holds no private key",
            ),
        ] {
            let (certificate, key) = (certificate.clone(), key.clone());
            let files = TlsFiles {
                certificate,
                key,
                authorities: None,
            };
            let error = TlsIdentity::load(&files).err().unwrap().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
