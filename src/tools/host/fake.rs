//! A procfs and sysfs tree for tests, which must never touch the machine's own.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::Host;

pub struct FakeHost {
    pub host: Host,
    root: tempfile::TempDir,
}

impl FakeHost {
    pub const DATA_DIR: &str = "/srv/fast data";

    pub fn with(files: &[(&str, &str)]) -> Self {
        let root = tempfile::tempdir().unwrap();
        let host = Host::at(root.path());
        let fake = Self { host, root };
        for (path, content) in files {
            fake.write(path, content);
        }
        fake
    }

    /// Four cores, a network card with two queues, and XFS on a RAID set of two NVMe disks.
    pub fn untuned_server() -> Self {
        let fake = Self::with(&[
            (
                "/proc/self/mountinfo",
                "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n\
                 2 1 9:0 / /srv/fast\\040data rw shared:1 - xfs /dev/md0 rw",
            ),
            ("/srv/fast data/lock", ""),
            ("/proc/sys/vm/swappiness", "60"),
            ("/proc/sys/net/core/somaxconn", "128"),
            ("/proc/sys/net/ipv4/tcp_max_syn_backlog", "65536"),
            ("/proc/irq/40/smp_affinity_list", "0-3"),
            ("/proc/irq/41/smp_affinity_list", "3"),
            ("/sys/class/net/eth0/device/msi_irqs/40", "msix"),
            ("/sys/class/net/eth0/device/msi_irqs/41", "msix"),
            ("/sys/block/sda/queue/scheduler", "none [mq-deadline]"),
            ("/sys/block/nvme0n1/queue/scheduler", "none [kyber]"),
            ("/sys/block/nvme0n1/queue/write_cache", "write back"),
            ("/sys/block/nvme0n1/nvme0n1p1/partition", "1"),
            ("/sys/block/nvme1n1/queue/scheduler", "[none] kyber"),
            ("/sys/block/nvme1n1/queue/write_cache", "write through"),
            ("/sys/devices/system/cpu/online", "0-3"),
            (
                "/sys/kernel/mm/transparent_hugepage/enabled",
                "[always] madvise never",
            ),
        ]);
        let policy = "/sys/devices/system/cpu/cpufreq/policy0";
        fake.write(&format!("{policy}/scaling_governor"), "powersave");
        let governors = format!("{policy}/scaling_available_governors");
        fake.write(&governors, "performance powersave");
        let clock = "/sys/devices/system/clocksource/clocksource0";
        fake.write(&format!("{clock}/current_clocksource"), "hpet");
        fake.write(&format!("{clock}/available_clocksource"), "tsc hpet");
        fake.link("/sys/dev/block/9:0", "/sys/block/md0");
        fake.link("/sys/block/md0/slaves/a", "/sys/block/nvme0n1/nvme0n1p1");
        fake.link("/sys/block/md0/slaves/b", "/sys/block/nvme1n1");
        fake
    }

    pub fn write(&self, path: &str, content: &str) {
        fs::write(self.with_parents(path), format!("{content}\n")).unwrap();
    }

    fn link(&self, path: &str, target: &str) {
        symlink(self.host.locate(target), self.with_parents(path)).unwrap();
    }

    fn with_parents(&self, path: &str) -> PathBuf {
        let path = self.host.locate(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    /// The setting that each file holds.
    pub fn snapshot(&self) -> BTreeMap<String, String> {
        let (mut files, mut pending) = (BTreeMap::new(), vec![self.root.path().to_owned()]);
        while let Some(path) = pending.pop() {
            if path.is_file() {
                let name = Path::new("/").join(path.strip_prefix(&self.root).unwrap());
                let name = name.to_str().unwrap();
                files.insert(name.to_owned(), self.host.setting(name).unwrap());
            } else if !path.is_symlink() {
                pending.extend(path.read_dir().unwrap().map(|it| it.unwrap().path()));
            }
        }
        files
    }
}
