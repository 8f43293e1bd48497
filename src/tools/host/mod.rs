//! What procfs and sysfs say about the machine.
//!
//! Every path is taken below a root, so the same code reads a host that is mounted into a
//! container, and a tree that a test made. A file that is missing or unreadable is `None`.

mod cgroup;
mod cpus;
mod disks;
#[cfg(test)]
pub mod fake;
mod knobs;

use std::fs;
use std::path::{Path, PathBuf};

pub use cpus::CpuSet;
pub use disks::nearest_existing;
pub use knobs::{Knob, Reading};

pub struct Host {
    root: PathBuf,
}

impl Host {
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// Where the host's absolute `path` is for this process.
    pub fn locate(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.root.join(path.strip_prefix("/").unwrap_or(path))
    }

    pub fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        let bytes = fs::read(self.locate(path)).ok()?;
        Some(String::from_utf8_lossy(&bytes).trim().to_owned())
    }

    /// Reads a setting. Of a menu such as `always [madvise] never`, that is the chosen item.
    pub fn setting(&self, path: &str) -> Option<String> {
        let text = self.read(path)?;
        let chosen = text.split_once('[').and_then(|(_, it)| it.split_once(']'));
        Some(chosen.map_or(text.as_str(), |(it, _)| it).to_owned())
    }

    /// The names in a directory, with numbers in numeric order.
    pub fn list(&self, path: impl AsRef<Path>) -> Vec<String> {
        let entries = fs::read_dir(self.locate(path)).into_iter().flatten();
        let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        let mut names: Vec<_> = names.collect();
        names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        names
    }

    pub fn runs(&self, program: &str) -> bool {
        let named = |id: &String| self.read(format!("/proc/{id}/comm")).as_deref() == Some(program);
        self.list("/proc").iter().any(named)
    }
}
