//! The settings of a node that is one of several.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Result, anyhow, bail, ensure};

use super::listeners::{parse_address, parse_host};
use crate::model::{ClusterConfig, Endpoint, NodeId, TlsFiles};
use crate::tools::lists::{List, all, list_of};
use crate::tools::units::parse_size;

#[derive(clap::Args)]
pub struct ClusterSettings {
    /// This node's id, which its data directory keeps for good
    #[arg(long, value_name = "ID", default_value = "1", value_parser = parse_node_id)]
    pub node_id: NodeId,
    /// Where this node stands, such as its rack or zone. The replicas of a new partition are spread over racks
    #[arg(long, value_name = "NAME", value_parser = parse_rack)]
    pub rack: Option<String>,
    /// The nodes of the cluster, this one included, as ID@HOST:PORT. Repeat it, or part several with commas [default: a single node]
    #[arg(long, value_name = "NODE", value_parser = list_of(parse_peer))]
    peers: Vec<List<(NodeId, Endpoint)>>,
    /// Where other nodes connect [default: this node's address in --peers]
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_address)]
    rpc_listen: Option<SocketAddr>,
    /// The id of a running cluster to join, for a node that is not in its members' --peers
    #[arg(long, value_name = "CLUSTER_ID", value_parser = parse_cluster_id)]
    join: Option<String>,
    /// This node's certificate for mutual TLS between nodes, in PEM. It names the node's host in --peers
    #[arg(long, value_name = "FILE")]
    rpc_tls_cert: Option<PathBuf>,
    /// That certificate's private key, in PEM and not encrypted
    #[arg(long, value_name = "FILE")]
    rpc_tls_key: Option<PathBuf>,
    /// The authorities that sign nodes' certificates and no others, in PEM
    #[arg(long, value_name = "FILE")]
    rpc_tls_ca: Option<PathBuf>,
    /// The most that this node sends each second to replicas that are new or far behind
    #[arg(long, value_name = "SIZE", default_value = "100MiB", value_parser = parse_rate)]
    catch_up_rate: u64,
}

fn parse_rack(text: &str) -> Result<String, String> {
    let name = text.trim();
    match (1..=255).contains(&name.len()) && !name.contains(char::is_control) {
        true => Ok(name.to_owned()),
        false => Err("write a name of up to 255 bytes, such as eu-west-1a".into()),
    }
}

impl ClusterSettings {
    pub fn resolve(self) -> Result<Option<ClusterConfig>> {
        let tls = match (self.rpc_tls_cert, self.rpc_tls_key, self.rpc_tls_ca) {
            (Some(certificate), Some(key), authorities @ Some(_)) => Some(TlsFiles {
                certificate,
                key,
                authorities,
            }),
            (None, None, None) => None,
            _ => bail!("--rpc-tls-cert, --rpc-tls-key and --rpc-tls-ca go together"),
        };
        if self.peers.is_empty() {
            ensure!(
                self.rpc_listen.is_none() && self.join.is_none() && tls.is_none(),
                "--rpc-listen, --join and --rpc-tls-cert are for a cluster; give --peers too"
            );
            return Ok(None);
        }
        let mut peers = BTreeMap::new();
        for (id, address) in all(&self.peers).cloned() {
            ensure!(
                !peers.values().any(|known| *known == address),
                "--peers has the address {address} twice"
            );
            let is_new = peers.insert(id, address).is_none();
            ensure!(is_new, "--peers has node {id} twice");
        }
        let me = self.node_id;
        let Some(address) = peers.remove(&me) else {
            bail!("--peers must include this node, as {me}@HOST:PORT; or correct --node-id");
        };
        ensure!(
            self.join.is_none() || !peers.is_empty(),
            "--join needs a member of that cluster in --peers"
        );
        let listen = match self.rpc_listen {
            Some(listen) => listen,
            None => parse_address(&address.to_string()).map_err(|cause| {
                anyhow!("cannot listen on {address} without --rpc-listen: {cause}")
            })?,
        };
        Ok(Some(ClusterConfig {
            listen,
            address,
            peers,
            join: self.join,
            tls,
            catch_up_bytes_per_second: self.catch_up_rate,
        }))
    }
}

fn parse_node_id(text: &str) -> Result<NodeId, String> {
    match text.trim().parse() {
        Ok(id @ 0..) => Ok(NodeId(id)),
        _ => Err(format!("a node's id is a number from 0 to {}", i32::MAX)),
    }
}

fn parse_peer(text: &str) -> Result<(NodeId, Endpoint), String> {
    let advice = "write ID@HOST:PORT, such as 1@10.0.0.1:33145";
    let (id, address) = text.split_once('@').ok_or(advice)?;
    let (host, port) = parse_host(address.trim())?;
    let port = port.ok_or(advice)?;
    Ok((parse_node_id(id)?, Endpoint { host, port }))
}

fn parse_cluster_id(text: &str) -> Result<String, String> {
    let fits = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    match text.len() == 22 && text.bytes().all(fits) {
        true => Ok(text.to_owned()),
        false => {
            Err("write the 22 characters after cluster.id= in a member's identity file".into())
        }
    }
}

fn parse_rate(text: &str) -> Result<u64, String> {
    match parse_size(text.trim().trim_end_matches("/s"))? {
        rate @ 65_536.. => Ok(rate),
        _ => Err("write at least 64KiB".into()),
    }
}
