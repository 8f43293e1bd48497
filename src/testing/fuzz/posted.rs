//! What a client of the HTTP API sends.

use hyper::header::{HeaderMap, HeaderValue, IF_MATCH};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};

use super::Target;
use crate::http::input::{KeyPath, Query, parse_expectation, parse_records};
use crate::record::json_line;

/// A line each for the path, the query and `If-Match`, and then the body.
pub const POSTED: Target = Target {
    run: |input| posted(input).is_some(),
    samples: || {
        let head = "/v1/topics/t/keys/a%2F%ffb\npartition=3&timeout=5s&erase=TRUE\n\"t-3@41\"";
        let body =
            r#"{"records": [{"value": {"base64": "/w=="}, "headers": [["a\n", null]]}, {}]}"#;
        vec![format!("{head}\n{body}").into()]
    },
};

fn posted(input: &[u8]) -> Option<()> {
    let mut lines = input.splitn(4, |&byte| byte == b'\n');
    let path = KeyPath::parse(str::from_utf8(lines.next()?).ok()?).ok()?;
    let written = percent_encode(&path.key, NON_ALPHANUMERIC);
    let again = KeyPath::parse(&format!("/v1/topics/t/keys/{written}"));
    assert_eq!(again.map(|it| it.key), Ok(path.key));

    let mut query = Query::parse(str::from_utf8(lines.next()?).ok()?).ok()?;
    query.take::<i32>("partition", "a number").ok()?;
    assert_ne!(query.take_duration("timeout").ok()?, Some(0));
    query.take_flag("erase").ok()?;
    query.finish().ok()?;

    let tag = HeaderValue::from_bytes(lines.next()?).ok()?;
    parse_expectation(&HeaderMap::from_iter([(IF_MATCH, tag)])).ok()?;

    let records = parse_records(lines.next()?).ok()?;
    let printed = json_line(&serde_json::json!({ "records": records }));
    assert!(!printed.contains(char::is_control));
    assert_eq!(parse_records(printed.as_bytes()), Ok(records));
    Some(())
}
