//! `whittle serve`.

use std::io::{self, Write};

use anyhow::Result;

use super::logging;
use super::settings::Settings;
use crate::security::Keyring;
use crate::tools::host::{CpuSet, Host};

#[derive(clap::Args)]
#[command(
    after_help = "Each setting is also a key of the --config file (data-dir) and a variable \
                  (WHITTLE_DATA_DIR). A flag beats a variable, which beats the file."
)]
pub struct Serve {
    /// Check the settings, print what they come to, and stop
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    settings: Settings,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        logging::start(self.settings.log_format, &self.settings.log_level);
        let config = self.settings.resolve(&Host::at("/"), &CpuSet::allowed()?)?;
        if self.dry_run {
            Keyring::load(&config)?;
            return Ok(writeln!(io::stdout(), "{config:#?}")?);
        }
        crate::broker::run(config)
    }
}
