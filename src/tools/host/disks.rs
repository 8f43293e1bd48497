//! Which file system and which disks hold a directory.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::Host;

/// Deeper than any real stack of RAID, encryption and volumes, so only a loop of links meets it.
const MAX_LAYERS: usize = 8;

pub struct Mount {
    pub file_system: String,
    /// `major:minor`.
    device: String,
    source: String,
}

/// The directory itself, or the one in which it would be created.
pub fn nearest_existing(directory: &Path) -> PathBuf {
    let absolute = std::path::absolute(directory).unwrap_or_else(|_| directory.to_owned());
    let existing = absolute.ancestors().find_map(|it| it.canonicalize().ok());
    existing.unwrap_or(absolute)
}

impl Host {
    pub fn mount_of(&self, directory: &Path) -> Option<Mount> {
        let directory = std::path::absolute(directory).ok()?;
        let resolved = nearest_existing(&self.locate(&directory));
        let inside = resolved.strip_prefix(self.root.canonicalize().ok()?).ok()?;
        let directory = Path::new("/").join(inside);
        let table = self.read("/proc/self/mountinfo")?;
        let mounts = table.lines().filter_map(|line| {
            let (before, after) = line.split_once(" - ")?;
            let (mut before, mut after) = (before.split(' '), after.split(' '));
            let device = before.nth(2)?.to_owned();
            let point = before.nth(1)?.replace("\\040", " ").replace("\\134", "\\");
            let mount = Mount {
                file_system: after.next()?.to_owned(),
                source: after.next()?.to_owned(),
                device,
            };
            directory
                .starts_with(&point)
                .then_some((point.len(), mount))
        });
        // Of two mounts on one point the later hides the earlier, and it is the one chosen.
        mounts.max_by_key(|(depth, _)| *depth).map(|(_, it)| it)
    }

    /// The names of the whole disks under any partitions, RAID sets and volumes.
    pub fn disks_of(&self, directory: &Path) -> BTreeSet<String> {
        let mut disks = BTreeSet::new();
        if let Some(mount) = self.mount_of(directory) {
            // btrfs reports a device number that sysfs does not know.
            let name = mount.source.strip_prefix("/dev/").unwrap_or("none");
            let by_number = format!("/sys/dev/block/{}", mount.device);
            for device in [by_number, format!("/sys/class/block/{name}")] {
                collect_disks(&self.locate(device), MAX_LAYERS, &mut disks);
            }
        }
        disks
    }
}

fn collect_disks(device: &Path, layers_left: usize, disks: &mut BTreeSet<String>) {
    let (Ok(mut device), 1..) = (device.canonicalize(), layers_left) else {
        return;
    };
    if device.join("partition").exists() {
        device.pop();
    }
    let parts = device.join("slaves").read_dir().into_iter().flatten();
    let parts: Vec<_> = parts.flatten().collect();
    if parts.is_empty() {
        disks.extend(device.file_name().map(|it| it.to_string_lossy().into()));
    }
    for part in parts {
        collect_disks(&part.path(), layers_left - 1, disks);
    }
}

#[cfg(test)]
mod tests {
    use crate::tools::host::fake::FakeHost;

    #[test]
    fn a_raid_set_of_partitions_leads_to_its_whole_disks() {
        let fake = FakeHost::untuned_server();
        let disks = fake.host.disks_of("/srv/fast data/not/yet".as_ref());
        assert_eq!(Vec::from_iter(disks), ["nvme0n1", "nvme1n1"]);
        let file_system = |path: &str| fake.host.mount_of(path.as_ref()).unwrap().file_system;
        assert_eq!(file_system("/srv/fast data"), "xfs");
        assert_eq!(file_system("/srv"), "ext4");
    }
}
