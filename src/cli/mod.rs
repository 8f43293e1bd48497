//! The command line.

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(version, about)]
struct Cli {}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    Cli::parse();
    ExitCode::SUCCESS
}
