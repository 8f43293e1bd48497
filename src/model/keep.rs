//! The configs `whittle.keep` and `whittle.keep.by`, parsed.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

use super::{ApiError, ErrorCode, Period};

/// What one group keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Keep {
    All,
    First,
    Newest(NonZeroU32),
    /// The first in each window of this length. It is of the second format.
    FirstWithin(Period),
}

/// What makes a group. At least one part is set.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupBy {
    pub key: bool,
    pub header: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeepRules {
    pub by: GroupBy,
    types: BTreeMap<Vec<u8>, Keep>,
    unlisted: Keep,
}

impl fmt::Display for Keep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("all"),
            Self::First => f.write_str("first"),
            Self::Newest(count) => count.fmt(f),
            Self::FirstWithin(window) => write!(f, "first/{window}"),
        }
    }
}

/// Names are escaped.
impl fmt::Display for KeepRules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, keep) in &self.types {
            write!(f, "{}:{keep},", name.escape_ascii())?;
        }
        let key = self.by.key.then(|| "key".to_owned());
        let header = self
            .by
            .header
            .iter()
            .map(|name| format!("header:{}", name.escape_debug()));
        let by = Vec::from_iter(key.into_iter().chain(header)).join(",");
        write!(f, "*:{} by {by}", self.unlisted)
    }
}

impl KeepRules {
    /// Reads the two configs, either of which may be unset or empty. Without `whittle.keep` there are no rules.
    pub fn parse(keep: Option<&str>, by: Option<&str>) -> Result<Option<Self>, ApiError> {
        let by = GroupBy::parse(by)?;
        let Some(keep) = keep.filter(|text| !text.is_empty()) else {
            return Ok(None);
        };
        let listed = ByType::parse("whittle.keep", keep, by.is_some(), Keep::parse)?;
        Ok(Some(Self {
            by: by.unwrap_or(GroupBy {
                key: true,
                header: None,
            }),
            types: listed.types,
            unlisted: listed.unlisted.unwrap_or(Keep::All),
        }))
    }

    pub fn for_type(&self, name: &[u8]) -> Keep {
        self.types.get(name).copied().unwrap_or(self.unlisted)
    }

    pub fn has_first(&self) -> bool {
        self.rules().any(|rule| rule.is_first())
    }

    pub fn has_window(&self) -> bool {
        (self.rules()).any(|rule| matches!(rule, Keep::FirstWithin(_)))
    }

    pub fn named_types(&self) -> impl Iterator<Item = &[u8]> {
        self.types.keys().map(Vec::as_slice)
    }

    pub fn has_count(&self) -> bool {
        self.rules().any(|rule| matches!(rule, Keep::Newest(_)))
    }

    fn rules(&self) -> impl Iterator<Item = Keep> {
        self.types.values().copied().chain([self.unlisted])
    }
}

impl Keep {
    fn parse(text: &str) -> Result<Self, String> {
        if let Some((first, window)) = text.split_once('/')
            && first.trim().eq_ignore_ascii_case("first")
        {
            let refuse = |cause| format!("the window {window:?} {cause}");
            return (Period::parse(window.trim()).map(Self::FirstWithin)).map_err(refuse);
        }
        match text.to_ascii_lowercase().as_str() {
            "all" => Ok(Self::All),
            "first" => Ok(Self::First),
            count => count.parse().map(Self::Newest).map_err(|_| {
                let rules = "first, first/DURATION, all, or a count of 1 or more";
                format!("{text:?} is not a rule; write {rules}")
            }),
        }
    }

    /// Whether it drops records on arrival.
    pub fn is_first(self) -> bool {
        matches!(self, Self::First | Self::FirstWithin(_))
    }
}

/// A config that gives one value, or one for each type of record.
pub(super) struct ByType<T> {
    pub types: BTreeMap<Vec<u8>, T>,
    pub unlisted: Option<T>,
}

impl<T> ByType<T> {
    /// `has_by` says whether `whittle.keep.by` is set.
    pub fn parse(
        config: &str,
        text: &str,
        has_by: bool,
        parse_value: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Self, ApiError> {
        let refuse = |cause: String| invalid(config, text, &cause);
        let (mut types, mut unlisted) = (BTreeMap::new(), None);
        for item in items(text) {
            let (name, value) = item.rsplit_once(':').unwrap_or(("*", item));
            let name = name.trim().trim_matches('"');
            let value = parse_value(value.trim()).map_err(refuse)?;
            let earlier = match name {
                "*" => unlisted.replace(value),
                _ => types.insert(name.as_bytes().to_vec(), value),
            };
            if earlier.is_some() {
                return Err(refuse(format!("the type {name:?} is listed twice")));
            }
        }
        if !has_by && !types.is_empty() {
            let cause = "rules per type need whittle.keep.by, to say where a record's type is";
            return Err(refuse(cause.into()));
        }
        Ok(Self { types, unlisted })
    }
}

impl GroupBy {
    /// `None` if the config is unset or empty.
    pub(super) fn parse(text: Option<&str>) -> Result<Option<Self>, ApiError> {
        let Some(text) = text.filter(|text| !text.is_empty()) else {
            return Ok(None);
        };
        let mut by = Self {
            key: false,
            header: None,
        };
        for item in items(text) {
            let header = item
                .split_once(':')
                .filter(|(kind, _)| kind.trim().eq_ignore_ascii_case("header"))
                .map(|(_, name)| name.trim());
            match header {
                None if item.eq_ignore_ascii_case("key") && !by.key => by.key = true,
                Some(name) if name.to_ascii_lowercase().starts_with("whittle.") => {
                    let cause = "whittle.* headers are markers, which are not stored";
                    return Err(invalid("whittle.keep.by", text, cause));
                }
                Some(name) if !name.is_empty() && by.header.is_none() => {
                    by.header = Some(name.to_owned());
                }
                _ => {
                    let cause = "write key, header:NAME, or key,header:NAME";
                    return Err(invalid("whittle.keep.by", text, cause));
                }
            }
        }
        Ok(Some(by))
    }
}

/// Splits a list. Brackets are how `kafka-configs.sh` quotes one, so people write them elsewhere too.
fn items(text: &str) -> impl Iterator<Item = &str> {
    let text = text.trim();
    let inner = text.strip_prefix('[').and_then(|t| t.strip_suffix(']'));
    inner.unwrap_or(text).split(',').map(str::trim)
}

fn invalid(config: &str, value: &str, cause: &str) -> ApiError {
    let value: String = value.chars().take(200).collect();
    let cause: String = cause.chars().take(300).collect();
    let message = format!("Invalid value {value:?} for configuration {config}: {cause}");
    ApiError::new(ErrorCode::InvalidConfig, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn newest(count: u32) -> Keep {
        Keep::Newest(NonZeroU32::new(count).unwrap())
    }

    #[test]
    fn a_type_may_hold_colons_and_unlisted_types_follow_the_star() {
        let rules = KeepRules::parse(Some("[urn:x:2, Joined:FIRST,*:10]"), Some("key, header:t"));
        let rules = rules.unwrap().unwrap();
        let found = [&b"urn:x"[..], b"Joined", b"other"].map(|name| rules.for_type(name));
        assert_eq!(found, [newest(2), Keep::First, newest(10)]);
        assert_eq!((rules.by.key, rules.by.header), (true, Some("t".into())));
    }

    #[test]
    fn a_bad_rule_is_refused_with_its_config_and_cause() {
        for (keep, by, expected) in [
            (Some("0"), None, "whittle.keep: \"0\" is not a rule"),
            (Some("[]"), None, "whittle.keep: \"\" is not a rule"),
            (Some("first/1M"), None, "the window \"1M\" could be"),
            (Some("1,2"), None, "listed twice"),
            (Some("A:1,A:2"), Some("key"), "\"A\" is listed twice"),
            (Some("A:1"), None, "need whittle.keep.by"),
            (None, Some("value"), "whittle.keep.by: write key"),
            (None, Some("header:a,header:b"), "whittle.keep.by: write"),
            (None, Some("header:whittle.id"), "are markers"),
        ] {
            let error = KeepRules::parse(keep, by).unwrap_err();
            assert_eq!(error.code, ErrorCode::InvalidConfig);
            assert!(error.message.contains(expected), "{error}");
        }
    }
}
