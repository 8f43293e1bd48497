//! The real binary against real clients, with a module for each subject.

mod harness;

mod admin;
mod affinity;
mod cluster;
mod commands;
mod configs;
mod consumer_groups;
mod damage;
mod describe;
mod fetch;
mod groups;
mod journal;
mod keys;
mod lifetime;
mod log;
mod many;
mod operations;
mod order;
mod overload;
mod process;
mod protocol;
mod quotas;
mod security;
mod share_groups;
mod stored;
mod tools;
mod topics;
mod transactions;
mod versions;
