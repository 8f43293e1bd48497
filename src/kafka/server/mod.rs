//! Connections: accepting them, logging in, reading requests and writing answers within the budgets.

pub mod access;
pub mod affinity;
pub mod bulk;
pub mod connection;
pub mod context;
pub mod listener;
pub mod memory;
pub mod metrics;
pub mod request_reader;
pub mod response_writer;
pub mod session;
pub mod slow_clients;
pub mod state;
pub mod throttle;
pub mod tls;
pub mod transport;
