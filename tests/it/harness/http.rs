//! A client of the HTTP API.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;
use ureq::Agent;
use ureq::http::Request;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::{Broker, free_port};

#[derive(Clone)]
pub struct Http {
    base: String,
    agent: Agent,
    headers: Vec<(String, String)>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub tag: Option<String>,
    pub body: Value,
}

impl Broker {
    /// Has it serve the API from its next start.
    pub fn with_http(&mut self) -> Http {
        let address = format!("127.0.0.1:{}", free_port());
        self.flags.push(format!("--http-listen={address}"));
        Http::new(format!("http://{address}"), TlsConfig::default())
    }
}

impl Http {
    fn new(base: String, tls: TlsConfig) -> Self {
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None)
            .max_idle_connections(0)
            .tls_config(tls);
        Self {
            base,
            agent: config.build().into(),
            headers: Vec::new(),
        }
    }

    #[expect(deprecated, reason = "ring has no post-quantum key exchange")]
    pub fn over_tls(&self, authority: impl AsRef<Path>) -> Self {
        let authority = Certificate::from_pem(&fs::read(authority).unwrap()).unwrap();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::new_with_certs(&[authority]))
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        Self::new(self.base.replace("http:", "https:"), tls.build())
    }

    pub fn header(&self, name: &str, value: &str) -> Self {
        let mut client = self.clone();
        client.headers.push((name.into(), value.into()));
        client
    }

    /// `path` is what follows `/v1/topics/`.
    pub fn send(&self, method: &str, path: &str, body: &str) -> Answer {
        let uri = format!("{}/v1/topics/{path}", self.base);
        let mut request = Request::builder().method(method).uri(uri);
        for (name, value) in &self.headers {
            request = request.header(name, value);
        }
        let mut response = match body {
            "" => self.agent.run(request.body(()).unwrap()),
            _ => self.agent.run(request.body(body).unwrap()),
        }
        .unwrap();
        let tag = response.headers().get("ETag");
        Answer {
            status: response.status().as_u16(),
            tag: tag.map(|it| it.to_str().unwrap().into()),
            body: serde_json::from_reader(response.body_mut().as_reader()).unwrap(),
        }
    }

    pub fn get(&self, path: &str) -> Answer {
        self.send("GET", path, "")
    }

    pub fn delete(&self, path: &str) -> Answer {
        self.send("DELETE", path, "")
    }

    pub fn post(&self, path: &str, body: &Value) -> Answer {
        let client = self.header("Content-Type", "application/json");
        client.send("POST", path, &body.to_string())
    }

    pub fn append(&self, path: &str, value: &str) -> Answer {
        self.post(
            path,
            &serde_json::json!({ "records": [{ "value": value }] }),
        )
    }
}

impl Answer {
    #[track_caller]
    pub fn values(&self) -> Vec<&str> {
        assert_eq!(self.status, 200, "{self:?}");
        let records = self.body["records"].as_array().unwrap().iter();
        records.map(|it| it["value"].as_str().unwrap()).collect()
    }
}
