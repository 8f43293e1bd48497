//! Holds `docs/openapi.json` against the server.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::start;
use crate::harness::Answer;

struct Description {
    root: Value,
    /// The methods and statuses that the server has given.
    seen: BTreeSet<(String, String)>,
}

const METHODS: [&str; 3] = ["post", "get", "delete"];

impl Description {
    fn route(&self) -> &Value {
        &self.root["paths"]["/v1/topics/{topic}/keys/{key}"]
    }

    fn resolve<'a>(&'a self, node: &'a Value) -> &'a Value {
        let target = |link: &str| self.root.pointer(&link[1..]).expect("a link's target");
        node["$ref"].as_str().map_or(node, target)
    }

    /// An object may have no field that is not described.
    fn fits(&self, value: &Value, schema: &Value) -> bool {
        let schema = self.resolve(schema);
        let each = |name| schema[name].as_array().into_iter().flatten();
        match (schema["type"].as_str(), value) {
            (None, _) => each("oneOf").filter(|it| self.fits(value, it)).count() == 1,
            (Some("null"), Value::Null) | (Some("string"), Value::String(_)) => true,
            (Some("integer"), _) => value.is_i64(),
            (Some("array"), Value::Array(items)) => {
                items.iter().all(|it| self.fits(it, &schema["items"]))
            }
            (Some("object"), Value::Object(fields)) => {
                each("required").all(|it| fields.contains_key(it.as_str().unwrap()))
                    && (fields.iter()).all(|(name, it)| self.fits(it, &schema["properties"][name]))
            }
            _ => false,
        }
    }

    #[track_caller]
    fn expect(&mut self, method: &str, status: u16, answer: Answer) {
        assert_eq!(answer.status, status, "{answer:?}");
        let responses = &self.route()[method]["responses"];
        let listed = [status.to_string(), "default".into()];
        let listed = listed.into_iter().find(|it| responses.get(it).is_some());
        let response = self.resolve(&responses[listed.as_ref().unwrap()]);
        let schema = &response["content"]["application/json"]["schema"];
        assert!(self.fits(&answer.body, schema), "{answer:?}");
        assert!(answer.tag.is_none() || response["headers"]["ETag"].is_object());
        self.seen.insert((method.into(), listed.unwrap()));
    }

    /// Every parameter that has an example.
    fn example_query(&self, method: &str) -> String {
        let lists = [self.route(), &self.route()[method]].map(|it| &it["parameters"]);
        let parameters = lists.into_iter().flat_map(|it| it.as_array().unwrap());
        let pairs = parameters.filter_map(|it| {
            let example = it.get("example")?.to_string();
            Some(format!(
                "{}={}",
                it["name"].as_str()?,
                example.trim_matches('"')
            ))
        });
        Vec::from_iter(pairs).join("&")
    }
}

#[test]
fn the_server_gives_every_answer_that_is_described_in_its_described_form() {
    let mut api = Description {
        root: serde_json::from_str(include_str!("../../../docs/openapi.json")).unwrap(),
        seen: BTreeSet::new(),
    };
    let (_broker, http) = start();
    let posted = api.route()["post"]["requestBody"]["content"]["application/json"].clone();
    assert!(api.fits(&posted["example"], &posted["schema"]));
    assert!(!api.fits(&json!({ "records": [{ "key": "k" }] }), &posted["schema"]));

    let stranger = http.header("Host", "page.example");
    for (method, success) in METHODS.into_iter().zip([201, 200, 200]) {
        let example = format!("t/keys/k?{}", api.example_query(method));
        for (client, path, status) in [
            (&http, &*example, success),
            (&http, "t/keys/k?partition=0", success),
            (&http, "t/keys/k?unknown=1", 400),
            (&http, "missing/keys/k", 404),
            (&stranger, "t/keys/k", 421),
        ] {
            let answer = match method {
                "post" => client.post(path, &posted["example"]),
                _ => client.send(&method.to_uppercase(), path, ""),
            };
            api.expect(method, status, answer);
        }
    }
    http.append("t/keys/two?partition=0", "v");
    let claim = http.header("If-None-Match", "*");
    api.expect("post", 412, claim.append("t/keys/two", "v"));
    http.append("t/keys/two?partition=1", "v");
    api.expect("post", 409, http.append("t/keys/two", "v"));
    api.expect("post", 413, http.append("t/keys/k", &"v".repeat(3 << 19)));
    api.expect("post", 415, http.send("POST", "t/keys/k", "{}"));

    for method in METHODS {
        for status in api.route()[method]["responses"].as_object().unwrap().keys() {
            let pair = (method.to_owned(), status.clone());
            assert!(api.seen.contains(&pair), "{pair:?} was never given");
        }
    }
}
