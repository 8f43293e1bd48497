//! The config `whittle.ttl`, parsed.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::keep::{ByType, GroupBy};
use super::{ApiError, Period};

/// How long records live, by their type. `None` is for ever. This is a stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TtlRules {
    /// Holds a record's type. Without one, the type is the key.
    pub header: Option<String>,
    types: BTreeMap<Vec<u8>, Option<Period>>,
    unlisted: Option<Period>,
}

impl TtlRules {
    /// Reads `whittle.ttl` and `whittle.keep.by`. There are no rules if every record lives for ever.
    pub fn parse(ttl: Option<&str>, by: Option<&str>) -> Result<Option<Self>, ApiError> {
        let by = GroupBy::parse(by)?;
        let Some(ttl) = ttl.filter(|text| !text.is_empty()) else {
            return Ok(None);
        };
        let period = |text: &str| match text.eq_ignore_ascii_case("never") {
            true => Ok(None),
            false => (Period::parse(text).map(Some)).map_err(|cause| format!("{text:?} {cause}")),
        };
        let listed = ByType::parse("whittle.ttl", ttl, by.is_some(), period)?;
        let rules = Self {
            header: by.and_then(|by| by.header),
            types: listed.types,
            unlisted: listed.unlisted.flatten(),
        };
        Ok(Some(rules).filter(|rules| !rules.periods().is_empty()))
    }

    pub fn for_type(&self, name: Option<&[u8]>) -> Option<Period> {
        let listed = name.and_then(|name| self.types.get(name));
        listed.copied().unwrap_or(self.unlisted)
    }

    pub fn named_types(&self) -> impl Iterator<Item = &[u8]> {
        self.types.keys().map(Vec::as_slice)
    }

    /// Each that some record may have.
    pub fn periods(&self) -> BTreeSet<Period> {
        let listed = self.types.values().flatten();
        listed.copied().chain(self.unlisted).collect()
    }

    /// Whether some record could live longer under the `earlier` rules.
    pub fn may_shorten(&self, earlier: Option<&Self>) -> bool {
        let Some(earlier) = earlier.filter(|it| it.header == self.header) else {
            return true;
        };
        let names = self.named_types().chain(earlier.named_types()).map(Some);
        names.chain([None]).any(|name| {
            (self.for_type(name))
                .is_some_and(|new| earlier.for_type(name).is_none_or(|old| new < old))
        })
    }

    /// Whether no record outlives this period, whatever its type.
    pub fn is_longest(&self, period: Period) -> bool {
        let mut all = self.types.values().chain([&self.unlisted]);
        all.all(|other| other.is_some_and(|other| other <= period))
    }
}

/// Names are escaped.
impl fmt::Display for TtlRules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = |period: Option<Period>| period.map_or("never".into(), |it| it.to_string());
        for (name, &period) in &self.types {
            write!(f, "{}:{},", name.escape_ascii(), shown(period))?;
        }
        write!(f, "*:{}", shown(self.unlisted))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unlisted_and_untyped_records_follow_the_star() {
        let ttl = Some("[Beat:1H, Paid:NEVER, *:30d]");
        let rules = TtlRules::parse(ttl, Some("key,header:type"));
        let rules = rules.unwrap().unwrap();
        let types = [Some(&b"Beat"[..]), Some(b"Paid"), Some(b"other"), None];
        let found = types.map(|name| rules.for_type(name).map(|it| it.to_string()));
        let expected = [Some("1h"), None, Some("30d"), Some("30d")];
        assert_eq!(found, expected.map(|it| it.map(String::from)));
        assert!(!rules.periods().into_iter().any(|it| rules.is_longest(it)));
    }

    #[test]
    fn never_is_no_rule_and_types_need_their_place() {
        assert_eq!(TtlRules::parse(Some("never"), None), Ok(None));
        for (ttl, cause) in [
            ("A:1h", "need whittle.keep.by"),
            ("1h,2h", "listed twice"),
            ("1M", "whittle.ttl: \"1M\" could be minutes"),
        ] {
            let error = TtlRules::parse(Some(ttl), None).unwrap_err();
            assert!(error.message.contains(cause), "{error}");
        }
    }
}
