//! Takes up certificates, keys and authorities when their files change.
//!
//! New connections get the new ones. Files that cannot be used, such as a certificate whose key is
//! yet to be written, leave the old ones in force.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;

use crate::model::{BrokerConfig, ClientCertificates, TextFile, TlsFiles};
use crate::peer::{PeerTls, Peers};
use crate::runtime::{Shard, off_shard};
use crate::security::{ListenerTls, TlsIdentity};
use crate::service::Service;

const INTERVAL: Duration = Duration::from_secs(2);

/// Made before the files are first loaded, so that no change can fall between the two.
pub struct Certificates {
    listeners: Option<Watch>,
    clients: ClientCertificates,
    peers: Option<Watch>,
}

struct Watch {
    files: TlsFiles,
    seen: u64,
}

pub fn load_peer_tls(files: &TlsFiles) -> Result<PeerTls> {
    let identity = TlsIdentity::load(files)?;
    Ok(PeerTls {
        server: identity.server(ClientCertificates::Required)?,
        client: identity.client()?,
    })
}

/// Of the contents, since a file may be replaced behind a link, and keep its time.
fn digest(files: &TlsFiles) -> u64 {
    let mut hasher = DefaultHasher::new();
    for path in [&files.certificate, &files.key]
        .into_iter()
        .chain(&files.authorities)
    {
        TextFile::read(path)
            .map(TextFile::lossy)
            .ok()
            .hash(&mut hasher);
    }
    hasher.finish()
}

impl Watch {
    fn new(files: &TlsFiles) -> Self {
        Self {
            files: files.clone(),
            seen: digest(files),
        }
    }

    /// What the files now hold, if they have changed and can be used.
    async fn reload<T: Send + 'static>(
        &mut self,
        load: impl FnOnce(&TlsFiles) -> Result<T> + Send + 'static,
    ) -> Option<T> {
        let (files, seen) = (self.files.clone(), self.seen);
        let look = move || {
            let now = digest(&files);
            io::Result::Ok((now, (now != seen).then(|| load(&files))))
        };
        let loaded;
        (self.seen, loaded) = off_shard(look).await.ok()?;
        let certificate = &self.files.certificate;
        loaded?
            .inspect(|_| tracing::info!(?certificate, "reloaded the TLS files"))
            .inspect_err(|error| {
                tracing::warn!(
                    "the TLS files have changed, and the old ones stay in force: {error:#}"
                )
            })
            .ok()
    }
}

impl Certificates {
    pub fn watch(config: &BrokerConfig) -> Self {
        let of_peers = config.cluster.as_ref().and_then(|it| it.tls.as_ref());
        Self {
            listeners: config.security.tls.as_ref().map(Watch::new),
            clients: config.security.client_certificates,
            peers: of_peers.map(Watch::new),
        }
    }

    /// Runs on shard 0, once every shard has its services.
    pub async fn follow(mut self, shard: Rc<Shard>) {
        let clients = self.clients;
        while self.listeners.is_some() || self.peers.is_some() {
            shard.scheduler().sleep(INTERVAL).await;
            if let Some(watch) = &mut self.listeners
                && let Some(tls) = watch.reload(move |it| ListenerTls::load(it, clients)).await
            {
                shard
                    .call_all(async move |it: Rc<Service>| it.set_tls(tls))
                    .await;
            }
            if let Some(watch) = &mut self.peers
                && let Some(tls) = watch.reload(load_peer_tls).await
            {
                shard
                    .call_all(async move |it: Rc<Peers>| it.set_tls(tls))
                    .await;
            }
        }
    }
}
