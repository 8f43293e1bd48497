//! Kafka's client properties, as Java's tools and librdkafka's read them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use regex_lite::Regex;

use super::{Options, parse_broker};
use crate::model::TextFile;
use crate::tools::client::Mechanism;
use crate::tools::lists::items;

type Properties = BTreeMap<String, String>;

/// What the file says about connecting. Properties that concern anything else are passed over.
pub fn read(path: &Path) -> Result<Options> {
    let text = TextFile::read(path).and_then(TextFile::exact);
    let options = text.and_then(|text| interpret(&parse(&text)?));
    options.with_context(|| format!("cannot use the client properties in {path:?}"))
}

/// The format of `java.util.Properties`.
fn parse(text: &str) -> Result<Properties> {
    let (mut properties, mut lines) = (Properties::new(), (1..).zip(text.lines()));
    while let Some((number, line)) = lines.next() {
        let mut line = line.trim_start().to_owned();
        if line.is_empty() || line.starts_with(['#', '!']) {
            continue;
        }
        while (line.len() - line.trim_end_matches('\\').len()) % 2 == 1 {
            line.pop();
            line.extend(lines.next().map(|(_, next)| next.trim_start()));
        }
        let end = line.find(|it: char| it == '=' || it == ':' || it.is_whitespace());
        let (name, rest) = line.split_at(end.unwrap_or(line.len()));
        let rest = rest.trim_start();
        let value = unescape(rest.strip_prefix(['=', ':']).unwrap_or(rest).trim());
        let value = value.with_context(|| format!("line {number} has a malformed \\u escape"))?;
        properties.insert(name.to_owned(), value);
    }
    Ok(properties)
}

fn unescape(text: &str) -> Option<String> {
    let (mut units, mut characters) = (Vec::new(), text.chars());
    while let Some(character) = characters.next() {
        let meant = match (character == '\\').then(|| characters.next()).flatten() {
            None => character,
            Some('t') => '\t',
            Some('n') => '\n',
            Some('r') => '\r',
            Some('f') => '\x0c',
            Some('u') => {
                let digits = String::from_iter(characters.by_ref().take(4));
                units.push(u16::from_str_radix(&digits, 16).ok()?);
                continue;
            }
            Some(other) => other,
        };
        units.extend_from_slice(meant.encode_utf16(&mut [0; 2]));
    }
    String::from_utf16(&units).ok()
}

fn interpret(properties: &Properties) -> Result<Options> {
    let get = |names: &[&str]| {
        let mut values = names.iter().filter_map(|name| properties.get(*name));
        values.find(|value| !value.is_empty()).map(String::as_str)
    };
    let brokers = items(get(&["bootstrap.servers", "metadata.broker.list"]).unwrap_or(""));
    let brokers: Result<_, _> = brokers.map(parse_broker).collect();
    let mut options = Options {
        bootstrap: brokers.map_err(|cause| anyhow!("bootstrap.servers: {cause}"))?,
        ..Options::default()
    };
    let protocol = get(&["security.protocol"]).unwrap_or("PLAINTEXT");
    let (has_sasl, has_tls) = match protocol.to_ascii_uppercase().as_str() {
        "PLAINTEXT" => (false, false),
        "SSL" => (false, true),
        "SASL_PLAINTEXT" => (true, false),
        "SASL_SSL" => (true, true),
        _ => bail!(
            "security.protocol is {protocol:?}; write PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL"
        ),
    };
    if has_tls {
        for inline in [
            "truststore.certificates",
            "keystore.key",
            "ca.pem",
            "key.pem",
        ] {
            ensure!(
                get(&[&format!("ssl.{inline}")]).is_none(),
                "ssl.{inline} is not read; put it in a PEM file, and name that in \
                 ssl.truststore.location or ssl.keystore.location"
            );
        }
        // Both stores must be PEM. Reading one that is not says how to convert it.
        let path = |names: &[&str]| get(names).map(PathBuf::from);
        options.tls = true;
        options.tls_ca = path(&["ssl.truststore.location", "ssl.ca.location"]);
        let certificate = path(&["ssl.keystore.location", "ssl.certificate.location"]);
        let key = path(&["ssl.keystore.location", "ssl.key.location"]);
        ensure!(
            certificate.is_some() == key.is_some(),
            "ssl.certificate.location and ssl.key.location are needed together"
        );
        options.tls_identity = certificate.zip(key);
        for store in ["truststore", "keystore"] {
            let is_jks = |name| {
                let value = get(&[&format!("ssl.{store}.{name}")]);
                value.is_some_and(|it| it.to_ascii_lowercase().ends_with("jks"))
            };
            ensure!(
                !is_jks("type") && !is_jks("location"),
                "the {store} must be PEM, not JKS; convert it with \
                 `keytool -importkeystore -srckeystore FILE -destkeystore store.p12` and \
                 `openssl pkcs12 -in store.p12 -nodes -out store.pem`"
            );
        }
    }
    if has_sasl {
        let mechanism = get(&["sasl.mechanism", "sasl.mechanisms"]).unwrap_or("not set");
        options.mechanism = Some(Mechanism::from_str(mechanism, true).map_err(|_| {
            anyhow!("sasl.mechanism is {mechanism:?}; write SCRAM-SHA-256, SCRAM-SHA-512 or PLAIN")
        })?);
        let login = |name: &str| match get(&["sasl.jaas.config"]) {
            Some(jaas) => jaas_option(jaas, name),
            None => get(&[&format!("sasl.{name}")]).map(str::to_owned),
        };
        options.user = login("username");
        options.password = login("password");
        options.needs_user = true;
    }
    Ok(options)
}

/// The value of `name="value"` in a login module's options. The quotes may be single, or absent.
fn jaas_option(jaas: &str, name: &str) -> Option<String> {
    let option = r#"([\w.]+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^\s;]+))"#;
    let option = Regex::new(option).ok()?;
    let found = option.captures_iter(jaas).find(|it| &it[1] == name)?;
    unescape(found.iter().skip(2).flatten().next()?.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(text: &str) -> Result<Options> {
        interpret(&parse(text)?)
    }

    #[test]
    fn javas_and_librdkafkas_properties_say_the_same() {
        let java = r#"
            # password="not this one"
            bootstrap.servers : a\:1, b:2
            security.protocol=SASL_SSL
            sasl.mechanism SCRAM-SHA-512
            sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required \
                password="p\\"; username=x" \
                username = 'zo\u00eb';
            ssl.truststore.location=/ca.pem
            acks=all"#;
        let librdkafka = "bootstrap.servers=a:1,b:2\nsecurity.protocol=sasl_ssl \n\
            sasl.mechanisms=SCRAM-SHA-512\nsasl.username=zoë\nsasl.password=p\"; username=x\n\
            ssl.ca.location=/ca.pem";
        for text in [java, librdkafka] {
            let found = options(text).unwrap();
            assert_eq!(found.bootstrap, ["a:1", "b:2"]);
            assert_eq!(found.tls_ca, Some("/ca.pem".into()));
            assert_eq!(found.mechanism, Some(Mechanism::ScramSha512));
            assert_eq!(found.user.as_deref(), Some("zoë"));
            assert_eq!(found.password.as_deref(), Some("p\"; username=x"));
        }
    }

    #[test]
    fn what_cannot_be_honoured_is_named() {
        for (text, cause) in [
            ("security.protocol=TLS", "write PLAINTEXT"),
            (
                "security.protocol=SASL_SSL\nsasl.mechanism=GSSAPI",
                "GSSAPI",
            ),
            (
                "security.protocol=SSL\nssl.truststore.location=a.JKS",
                "keytool",
            ),
            ("security.protocol=SSL\nssl.keystore.key=x", "PEM file"),
            ("security.protocol=SSL\nssl.key.location=x", "together"),
            ("a=b\npath=C:\\users", "line 2"),
        ] {
            let error = options(text).err().unwrap().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
