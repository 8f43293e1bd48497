//! Where the broker listens, and where it says that it is.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use anyhow::{Result, bail, ensure};

use crate::model::{Endpoint, HttpListener, Listener};
use crate::tools::lists::{List, all, list_of};

#[derive(clap::Args)]
pub struct ListenerSettings {
    /// Where clients connect: [NAME=][PROTOCOL://]HOST:PORT, with the protocol plaintext, ssl, sasl_plaintext or sasl_ssl. Repeat it, or part several with commas
    #[arg(long, value_name = "LISTENER")]
    #[arg(default_value = "127.0.0.1:9092", value_parser = list_of(Listen::parse))]
    listen: Vec<List<Listen>>,
    /// What clients are told to connect to: [NAME=]HOST[:PORT], for the named listener or for all [default: the address that they reached]
    #[arg(long, value_name = "ADDRESS", value_parser = list_of(Advertise::parse))]
    advertise: Vec<List<Advertise>>,
    /// Where /ready and /metrics are served, or off
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:9644")]
    #[arg(value_parser = AdminAddress::parse)]
    pub admin_listen: AdminAddress,
    /// Where the HTTP API for keys is served, or off: [PROTOCOL://]HOST:PORT. Without a protocol it has TLS if any listener has, and needs a login if any does
    #[arg(long, value_name = "ADDRESS", default_value = "off", value_parser = HttpAddress::parse)]
    http_listen: HttpAddress,
}

impl ListenerSettings {
    pub fn resolve_http(&self, listeners: &[Listener]) -> Option<HttpListener> {
        let HttpAddress {
            bind,
            host,
            tls,
            needs_login,
        } = self.http_listen.clone();
        Some(HttpListener {
            bind: bind?,
            host,
            tls: tls.unwrap_or(listeners.iter().any(|it| it.tls)),
            needs_login: needs_login.unwrap_or(listeners.iter().any(|it| it.sasl)),
        })
    }

    pub fn resolve(&self) -> Result<Vec<Listener>> {
        let mut listeners: Vec<Listener> = Vec::new();
        let advertised: Vec<_> = all(&self.advertise).cloned().collect();
        for Listen { named, listener } in all(&self.listen) {
            let mut listener = listener.clone();
            if listeners.iter().any(|it| it.name == listener.name) {
                ensure!(!named, "--listen has two listeners named {}", listener.name);
                listener.name += &format!("-{}", listeners.len() + 1);
            }
            let own = |it: &&Advertise| it.listener.as_ref() == Some(&listener.name);
            let general = advertised.iter().find(|it| it.listener.is_none());
            if let Some(Advertise { host, port, .. }) = advertised.iter().find(own).or(general) {
                let port = port.unwrap_or(listener.bind.port());
                ensure!(
                    host.is_some() || port == listener.bind.port(),
                    "--advertise needs a host, to tell clients of port {port}"
                );
                listener.advertised = host.clone().map(|host| Endpoint { host, port });
            }
            listeners.push(listener);
        }
        let names: Vec<_> = listeners.iter().map(|it| it.name.as_str()).collect();
        let all = names.join(", ");
        for (at, advertise) in advertised.iter().enumerate() {
            let repeated = advertised[..at]
                .iter()
                .any(|it| it.listener == advertise.listener);
            match advertise.listener.as_deref() {
                Some(name) if !names.contains(&name) => {
                    bail!("--advertise names the listener {name}, but the listeners are: {all}")
                }
                Some(name) if repeated => bail!("--advertise names the listener {name} twice"),
                None if repeated || (advertise.port.is_some() && names.len() > 1) => {
                    bail!("write --advertise as NAME=HOST:PORT; the listeners are: {all}")
                }
                _ => {}
            }
        }
        Ok(listeners)
    }
}

#[derive(Clone)]
struct Listen {
    named: bool,
    listener: Listener,
}

impl Listen {
    fn parse(text: &str) -> Result<Self, String> {
        let (name, rest) = split_name(text)?;
        let (protocol, address) = rest.split_once("://").unwrap_or(("plaintext", rest));
        let protocol = protocol.to_ascii_lowercase().replace('-', "_");
        let (sasl, tls) = match protocol.as_str() {
            "plaintext" => (false, false),
            "ssl" => (false, true),
            "sasl_plaintext" => (true, false),
            "sasl_ssl" => (true, true),
            _ => {
                return Err("the protocols are plaintext, ssl, sasl_plaintext and sasl_ssl; name a listener as in internal=ssl://:9093".into());
            }
        };
        Ok(Self {
            named: name.is_some(),
            listener: Listener {
                name: name.unwrap_or(protocol),
                bind: parse_address(address)?,
                advertised: None,
                tls,
                sasl,
            },
        })
    }
}

#[derive(Clone)]
struct Advertise {
    listener: Option<String>,
    /// Without one, as in `PLAINTEXT://:9092`, clients are told the address that they reached.
    host: Option<String>,
    port: Option<u16>,
}

impl Advertise {
    fn parse(text: &str) -> Result<Self, String> {
        let (name, rest) = split_name(text)?;
        // Kafka's advertised.listeners puts the listener's name where the protocol goes.
        let (listener, address) = match rest.split_once("://") {
            Some((scheme, address)) => (name.or(Some(scheme.to_ascii_lowercase())), address),
            None => (name, rest),
        };
        let (host, port) = match address.strip_prefix(':').map(str::parse) {
            Some(Ok(port)) => (None, Some(port)),
            _ => parse_host(address).map(|(host, port)| (Some(host), port))?,
        };
        Ok(Self {
            listener,
            host,
            port,
        })
    }
}

#[derive(Clone)]
pub struct AdminAddress(pub Option<SocketAddr>);

impl AdminAddress {
    fn parse(text: &str) -> Result<Self, String> {
        let off = ["off", "false"].contains(&text.trim().to_ascii_lowercase().as_str());
        (!off).then(|| parse_address(text)).transpose().map(Self)
    }
}

/// What it leaves open follows the listeners of Kafka's protocol.
#[derive(Clone)]
struct HttpAddress {
    bind: Option<SocketAddr>,
    host: String,
    tls: Option<bool>,
    needs_login: Option<bool>,
}

impl HttpAddress {
    fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim().trim_end_matches('/');
        let (scheme, address) = text.split_once("://").unwrap_or(("", text));
        let (tls, needs_login) = match &*scheme.to_ascii_lowercase() {
            "" => (None, None),
            "http" => (Some(false), None),
            "https" => (Some(true), None),
            _ => Listen::parse(text).map(|it| (Some(it.listener.tls), Some(it.listener.sasl)))?,
        };
        Ok(Self {
            bind: AdminAddress::parse(address)?.0,
            host: address.rsplit_once(':').unwrap_or_default().0.to_owned(),
            tls,
            needs_login,
        })
    }
}

/// An address for others to dial, whose port may be left out.
pub fn parse_host(address: &str) -> Result<(String, Option<u16>), String> {
    let with_port = address.rsplit_once(':');
    let (host, port) =
        match with_port.filter(|(host, _)| !host.contains(':') || host.ends_with(']')) {
            Some((host, port)) => match port.parse() {
                Ok(port @ 1..) => (host, Some(port)),
                _ => return Err("write a port from 1 to 65535".into()),
            },
            None => (address, None),
        };
    let host = host.trim_start_matches('[').trim_end_matches(']');
    let reachable = host
        .parse::<IpAddr>()
        .map_or(is_name(host), |ip| !ip.is_unspecified());
    if !reachable {
        return Err("write a host name or an address that others can reach".into());
    }
    Ok((host.to_owned(), port))
}

fn is_name(text: &str) -> bool {
    let fits = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
    (1..=253).contains(&text.len()) && text.bytes().all(fits)
}

fn split_name(text: &str) -> Result<(Option<String>, &str), String> {
    match text.split_once('=') {
        None => Ok((None, text.trim())),
        Some((name, rest)) if is_name(name.trim()) => {
            Ok((Some(name.trim().to_ascii_lowercase()), rest.trim()))
        }
        Some(_) => Err("a listener's name has only letters, digits, '.', '-' and '_'".into()),
    }
}

/// An address to bind. A name is looked up once, and its IPv4 address is preferred.
/// No host is every interface, as in Kafka.
pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let advice = "write HOST:PORT, such as 127.0.0.1:9092, or 0.0.0.0:9092 for every interface";
    let (host, port) = text.trim().rsplit_once(':').ok_or(advice)?;
    let host = if host.is_empty() { "0.0.0.0" } else { host };
    let found = format!("{host}:{port}")
        .to_socket_addrs()
        .map_err(|error| format!("{error}; {advice}"))?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or(advice.into())
}
