//! Requests and responses as bytes.

pub mod decode;
pub mod draft;
pub mod reply;
