//! The commands that are clients of a broker, as people run them.

mod access;
mod backup;
mod cluster;
mod keys;
mod mirror;
mod records;

use std::io::Write;
use std::process::{Child, Command, Output, Stdio};

use serde_json::Value;

use crate::harness::{BINARY, Broker};

/// `line` is split at its spaces.
fn command(line: &str) -> Command {
    let mut command = Command::new(BINARY);
    command.args(line.split(' '));
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

fn run(line: &str, input: &str) -> Output {
    let mut child = command(line).spawn().unwrap();
    // A command that fails early reads nothing.
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    child.wait_with_output().unwrap()
}

/// What a command that must succeed prints.
#[track_caller]
fn succeed(line: &str, input: &str) -> String {
    let output = run(line, input);
    assert!(
        output.status.success(),
        "{line}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn fail(line: &str, input: &str, cause: &str) {
    let output = run(line, input);
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(1) && errors.contains(cause),
        "{line}: {}: {errors}",
        output.status
    );
}

/// A command that runs until it is dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Broker {
    fn line(&self, line: &str) -> String {
        format!("{line} -b {}", self.address())
    }

    #[track_caller]
    pub fn cli(&self, line: &str) -> String {
        succeed(&self.line(line), "")
    }

    #[track_caller]
    fn feed(&self, line: &str, input: &str) -> String {
        succeed(&self.line(line), input)
    }

    #[track_caller]
    fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.cli(&format!("{line} --json"))).unwrap()
    }

    #[track_caller]
    fn refuses(&self, line: &str, cause: &str) {
        fail(&self.line(line), "", cause);
    }
}
