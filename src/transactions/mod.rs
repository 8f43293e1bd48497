//! Transactional ids and their transactions, kept in `__transaction_state`.

mod records;
#[cfg(test)]
mod tests;
mod transaction;
