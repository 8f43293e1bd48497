//! The records of `__transaction_state`. This is a stored format: add variants, and change none.
//!
//! Keys and values are postcard, so the first byte of each is its variant.

use serde::{Deserialize, Serialize};

use super::transaction::Transaction;
use crate::coordinator::{Unreadable, Write, decode, encode};

#[derive(Serialize, Deserialize)]
enum Key<'a> {
    TransactionalId(&'a str),
}

#[derive(Serialize, Deserialize)]
enum Value<T> {
    V0(T),
}

pub fn write(id: &str, state: Option<&Transaction>) -> Write {
    let value = state.map(|state| encode(&Value::V0(state)));
    (encode(&Key::TransactionalId(id)), value)
}

pub fn read<'a>(
    key: &'a [u8],
    value: Option<&[u8]>,
) -> Result<(&'a str, Option<Transaction>), Unreadable> {
    let Key::TransactionalId(id) = decode(key)?;
    let value = value.map(decode).transpose()?;
    Ok((id, value.map(|Value::V0(state)| state)))
}
