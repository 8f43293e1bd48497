//! Reads the parts of a request to the API. No message here repeats a key.

use std::collections::BTreeMap;
use std::str::FromStr;

use hyper::StatusCode;
use hyper::header::{HeaderMap, IF_MATCH, IF_NONE_MATCH};
use percent_encoding::percent_decode_str;
use serde::Deserialize;

use super::answer::Refusal;
use crate::model::{Excerpt, Offset, PartitionName, Period, at_most};
use crate::record::JsonRecord;
use crate::service::Expectation;

const MAX_RECORDS: usize = 10_000;

#[derive(Debug, PartialEq)]
pub struct KeyPath {
    pub topic: String,
    pub key: Vec<u8>,
}

impl KeyPath {
    pub fn parse(path: &str) -> Result<Self, Refusal> {
        let ["", "v1", "topics", topic, "keys", key] = Vec::from_iter(path.splitn(7, '/'))[..]
        else {
            let message =
                "the path is /v1/topics/{topic}/keys/{key}, with / in a key written as %2F";
            return Err(Refusal::new(StatusCode::NOT_FOUND, message));
        };
        let is_escape = |rest: &str| {
            rest.get(..2)
                .is_some_and(|it| it.bytes().all(|b| b.is_ascii_hexdigit()))
        };
        if !key.split('%').skip(1).all(is_escape) {
            return Err(Refusal::bad("a % in a key is written as %25"));
        }
        Ok(Self {
            topic: percent_decode_str(topic).decode_utf8_lossy().into(),
            key: percent_decode_str(key).collect(),
        })
    }
}

/// The parameters that have not been taken yet.
pub struct Query(BTreeMap<String, String>);

impl Query {
    pub fn parse(query: &str) -> Result<Self, Refusal> {
        let mut parameters = BTreeMap::new();
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            if parameters
                .insert(name.to_string(), value.to_string())
                .is_some()
            {
                return Err(Refusal::bad(format!(
                    "the parameter {} is given twice",
                    Excerpt(&name)
                )));
            }
        }
        Ok(Self(parameters))
    }

    fn take_with<T>(
        &mut self,
        name: &str,
        what: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, Refusal> {
        let refuse = |text: &str| Refusal::bad(format!("{name}: {} is not {what}", Excerpt(text)));
        let value = self.0.remove(name);
        (value.map(|text| parse(text.trim()).ok_or_else(|| refuse(&text)))).transpose()
    }

    pub fn take<T: FromStr>(&mut self, name: &str, what: &str) -> Result<Option<T>, Refusal> {
        self.take_with(name, what, |text| text.parse().ok())
    }

    /// In milliseconds.
    pub fn take_duration(&mut self, name: &str) -> Result<Option<u64>, Refusal> {
        self.take_with(name, "a duration such as 30s", |text| {
            Some(Period::parse(text).ok()?.as_ms() as u64)
        })
    }

    pub fn take_flag(&mut self, name: &str) -> Result<bool, Refusal> {
        let flag = self.take_with(name, "true or false", |text| {
            text.to_ascii_lowercase().parse().ok()
        });
        Ok(flag?.unwrap_or(false))
    }

    /// A misspelt `erase` must not pass for an erasure.
    pub fn finish(self) -> Result<(), Refusal> {
        match self.0.keys().next() {
            Some(name) => Err(Refusal::bad(format!(
                "this method has no parameter {}",
                Excerpt(name)
            ))),
            None => Ok(()),
        }
    }
}

pub fn parse_expectation(headers: &HeaderMap) -> Result<Expectation, Refusal> {
    let values = |name| {
        Vec::from_iter(
            headers
                .get_all(name)
                .iter()
                .map(|it| it.to_str().unwrap_or_default().trim()),
        )
    };
    match (&values(IF_MATCH)[..], &values(IF_NONE_MATCH)[..]) {
        ([], []) => Ok(Expectation::Anything),
        ([], ["*"]) => Ok(Expectation::None),
        (["*"], []) => Ok(Expectation::Some),
        ([tag], []) => parse_tag(tag).ok_or_else(|| {
            Refusal::bad(format!(
                "If-Match: {} is not one ETag, such as \"accounts-3@41\"",
                Excerpt(tag)
            ))
        }),
        _ => Err(Refusal::bad(
            "give either If-Match with one ETag, or If-None-Match: *",
        )),
    }
}

fn parse_tag(tag: &str) -> Option<Expectation> {
    // A proxy that compresses an answer makes its tag weak.
    let (partition, offset) = tag
        .trim_start_matches("W/")
        .trim_matches('"')
        .split_once('@')?;
    let (topic, index) = partition.rsplit_once('-')?;
    let name = PartitionName {
        topic: topic.into(),
        index: index.parse().ok()?,
    };
    Some(Expectation::At(
        name,
        Offset(offset.parse().ok().filter(|it| *it >= 0)?),
    ))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Posted {
    #[serde(deserialize_with = "at_most::<MAX_RECORDS, _, _>")]
    records: Vec<JsonRecord<'static>>,
}

pub fn parse_records(body: &[u8]) -> Result<Vec<JsonRecord<'static>>, Refusal> {
    let (text, _, is_garbled) = encoding_rs::UTF_8.decode(body);
    if is_garbled {
        return Err(Refusal::bad(
            "the body is not UTF-8; bytes go as {\"base64\": \"...\"}",
        ));
    }
    let posted = serde_json::from_str::<Posted>(&text);
    let records = posted
        .map_err(|error| Refusal::bad(format!("the body is not valid: {error}")))?
        .records;
    let is_placed = |it: &JsonRecord| {
        it.topic.is_some() || it.partition.is_some() || it.offset.is_some() || it.key.is_some()
    };
    match records.iter().position(is_placed) {
        Some(index) => Err(Refusal::bad(format!(
            "record {index}: a record has only value, headers and timestamp; the path has the key"
        ))),
        None => Ok(records),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_in_a_path_is_any_bytes() {
        let key = |path| KeyPath::parse(path).map(|it| it.key).ok();
        assert_eq!(key("/v1/topics/t/keys/a%2F%ff+b"), Some(b"a/\xff+b".into()));
        assert_eq!(key("/v1/topics/t/keys/"), Some(Vec::new()));
        for bad in [
            "/v1/topics/t/keys/a/b",
            "/v1/topics/t/keys/5%",
            "/v1/topics/t",
        ] {
            assert_eq!(key(bad), None, "{bad}");
        }
    }

    #[test]
    fn a_body_may_start_with_a_byte_order_mark_and_has_no_stray_field() {
        let count = |body: &str| parse_records(body.as_bytes()).map(|it| it.len()).ok();
        assert_eq!(
            count("\u{feff}{\"records\": [{}, {\"value\": \"v\"}]}\r\n"),
            Some(2)
        );
        let many = format!("{{\"records\": [{}{{}}]}}", "{},".repeat(MAX_RECORDS));
        for bad in [
            r#"{"records": [{"key": "k"}]}"#,
            r#"{"records": [{"valeu": "v"}]}"#,
            r#"{"records": [{"value": 1}]}"#,
            &many,
        ] {
            assert_eq!(count(bad), None);
        }
    }
}
