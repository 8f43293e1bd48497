//! The settings that say which host, directory and cores a command is about.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::host::{CpuSet, Host};

/// The settings that `check` and `tune` share with `serve`.
#[derive(clap::Args)]
pub struct Placement {
    /// A TOML file of settings
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where records and metadata are stored
    #[arg(long, value_name = "DIR", default_value = "whittle-data")]
    pub data_dir: PathBuf,
    /// The CPUs for shards, such as 2-15. The rest are left for interrupts [default: all allowed]
    #[arg(long, value_name = "LIST")]
    pub cpus: Option<CpuSet>,
}

/// What `check` and `tune` look at.
#[derive(clap::Args)]
pub struct Target {
    #[command(flatten)]
    pub placement: Placement,
    /// Where the host's root is mounted, when this runs in a container
    #[arg(long, value_name = "DIR", default_value = "/")]
    sysroot: PathBuf,
}

impl Target {
    pub fn host(&self) -> Result<Host> {
        let root = self.sysroot.canonicalize();
        root.map(Host::at)
            .with_context(|| format!("cannot open --sysroot {:?}", self.sysroot))
    }
}
