//! Which names a topic may have.

use super::{ApiError, ErrorCode, Excerpt};

pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
pub const TRANSACTIONS_TOPIC: &str = "__transaction_state";
/// The name of the broker's own metadata log, which clients never see.
pub const METADATA_TOPIC: &str = "__cluster_metadata";

const MAX_NAME_BYTES: usize = 249;

/// Whether only the broker may write to the topic.
pub fn is_internal_topic(name: &str) -> bool {
    name == OFFSETS_TOPIC || name == TRANSACTIONS_TOPIC
}

/// A name that passes is safe in a path, a log line and a metric's label.
pub fn validate_topic_name(name: &str) -> Result<(), ApiError> {
    let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    let cause = match name {
        "" => "it is empty",
        "." | ".." => "it cannot be '.' or '..'",
        METADATA_TOPIC => "it is reserved",
        _ if name.len() > MAX_NAME_BYTES => "it is longer than 249 characters",
        _ if !name.bytes().all(is_legal) => "use only ASCII letters, digits, '.', '_' and '-'",
        _ => return Ok(()),
    };
    let message = format!("Topic name {} is invalid: {cause}", Excerpt(name));
    Err(ApiError::new(ErrorCode::InvalidTopicException, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_kafkas_names_pass() {
        for name in ["a", "Orders_2.eu-west", "...", &"x".repeat(249)] {
            assert_eq!(validate_topic_name(name), Ok(()));
        }
        let long = "x".repeat(250);
        for name in [
            "",
            ".",
            "..",
            "../a",
            "a b",
            "ä",
            "a\n",
            &long,
            METADATA_TOPIC,
        ] {
            let error = validate_topic_name(name).unwrap_err();
            assert_eq!(error.code, ErrorCode::InvalidTopicException);
            assert!(!error.message.contains('\n'));
        }
    }
}
