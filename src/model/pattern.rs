//! The regular expressions that clients send.

use regex_lite::{Regex, RegexBuilder};

use super::{ApiError, ErrorCode, Excerpt};

/// As in Kafka, it matches only a whole name. Matching takes time in proportion to `max_bytes`, the
/// most that it may compile to, for each byte of the name.
pub fn whole_name_pattern(pattern: &str, max_bytes: usize) -> Result<Regex, ApiError> {
    let refuse = |cause: &dyn std::fmt::Display| {
        let message = format!(
            "The regular expression {} is invalid: {cause}",
            Excerpt(pattern)
        );
        ApiError::new(ErrorCode::InvalidRegularExpression, message)
    };
    let build = |pattern: &str| {
        let built = RegexBuilder::new(pattern).size_limit(max_bytes).build();
        built.map_err(|cause| refuse(&cause))
    };
    if pattern.len() > max_bytes {
        return Err(refuse(&"it is too long"));
    }
    // It must be valid by itself, or the brackets around it could pair with its own.
    build(pattern)?;
    build(&format!("^(?:{pattern})$"))
}
