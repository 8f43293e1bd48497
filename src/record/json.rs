//! A record as JSON, in both directions.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Record;

/// A string, or `{"base64": "..."}` if the bytes are not UTF-8.
#[derive(Clone, Debug, PartialEq)]
pub struct JsonBytes<'a>(pub Cow<'a, [u8]>);

#[derive(Serialize, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "a key, value or header must be a string, null or {\"base64\": \"...\"}"
)]
enum Form<'a> {
    Text(Cow<'a, str>),
    Binary { base64: String },
}

impl Serialize for JsonBytes<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let form = match str::from_utf8(&self.0) {
            Ok(text) => Form::Text(text.into()),
            Err(_) => Form::Binary {
                base64: BASE64.encode(&self.0),
            },
        };
        form.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for JsonBytes<'_> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(Cow::Owned(match Form::deserialize(deserializer)? {
            Form::Text(text) => text.into_owned().into_bytes(),
            Form::Binary { base64 } => BASE64.decode(base64).map_err(D::Error::custom)?,
        })))
    }
}

/// Every field may be left out of what is read.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct JsonRecord<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic: Option<Cow<'a, str>>,
    pub partition: Option<i32>,
    pub offset: Option<i64>,
    pub timestamp: Option<i64>,
    pub key: Option<JsonBytes<'a>>,
    pub value: Option<JsonBytes<'a>>,
    pub headers: Vec<(JsonBytes<'a>, Option<JsonBytes<'a>>)>,
}

impl<'a> JsonRecord<'a> {
    pub fn of(partition: i32, record: &Record<'a>) -> Self {
        let bytes = |bytes: &'a [u8]| JsonBytes(bytes.into());
        let headers = record.headers();
        Self {
            topic: None,
            partition: Some(partition),
            offset: Some(record.offset.0),
            timestamp: Some(record.timestamp),
            key: record.key.map(bytes),
            value: record.value.map(bytes),
            headers: Vec::from_iter(headers.map(|(name, value)| (bytes(name), value.map(bytes)))),
        }
    }
}

/// JSON without any control character. serde leaves those from U+007F on, and terminals obey some.
pub fn json_line(value: &impl Serialize) -> String {
    let line = serde_json::to_string(value).expect("the keys of our maps are strings");
    if !line.contains(char::is_control) {
        return line;
    }
    let escaped = line.chars().map(|it| match it.is_control() {
        true => format!("\\u{:04x}", it as u32),
        false => it.to_string(),
    });
    escaped.collect()
}
