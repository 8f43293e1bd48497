//! Consumer groups and their committed offsets, kept in `__consumer_offsets`.

mod group;
mod member;
mod offsets;
mod records;
mod table;
#[cfg(test)]
mod tests;
