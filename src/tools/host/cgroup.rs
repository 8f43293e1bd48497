//! How much CPU time and memory this process may use, under either version of cgroups.

use std::path::{Path, PathBuf};

use super::Host;

impl Host {
    /// The machine's memory, or the tightest limit of any enclosing cgroup.
    pub fn memory_bytes(&self) -> Option<u64> {
        let installed = self.read("/proc/meminfo").and_then(|info| {
            let line = info.lines().find_map(|it| it.strip_prefix("MemTotal:"))?;
            let kibibytes: u64 = line.split_whitespace().next()?.parse().ok()?;
            kibibytes.checked_mul(1024)
        });
        let files = ["memory.max", "memory.high", "memory.limit_in_bytes"];
        let groups = self.cgroups("memory");
        let paths = groups.iter().flat_map(|it| files.map(|file| it.join(file)));
        let limits = paths.filter_map(|path| self.read(path)?.parse().ok());
        limits.chain(installed).min()
    }

    /// How many cores the tightest CPU quota keeps busy. It rounds down, since a shard that is
    /// throttled stalls its partitions for the rest of the period.
    pub fn cpu_quota(&self) -> Option<usize> {
        let quota = |group: &PathBuf| {
            let both = self.read(group.join("cpu.max")).or_else(|| {
                let quota = self.read(group.join("cpu.cfs_quota_us"))?;
                Some(quota + " " + &self.read(group.join("cpu.cfs_period_us"))?)
            })?;
            let (quota, period) = both.split_once(' ')?;
            let cores = quota
                .parse::<usize>()
                .ok()?
                .checked_div(period.parse().ok()?)?;
            Some(cores.max(1))
        };
        self.cgroups("cpu").iter().filter_map(quota).min()
    }

    /// The directories of this process's cgroup and its ancestors. In a container only the last
    /// may exist.
    fn cgroups(&self, controller: &str) -> Vec<PathBuf> {
        let mut groups = Vec::new();
        for line in self.read("/proc/self/cgroup").unwrap_or_default().lines() {
            let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
                continue;
            };
            if controllers.is_empty() || controllers.split(',').any(|it| it == controller) {
                let mount = Path::new("/sys/fs/cgroup").join(controllers);
                let ancestors = Path::new(path.trim_start_matches('/')).ancestors();
                groups.extend(ancestors.map(|group| mount.join(group)));
            }
        }
        groups
    }
}

#[cfg(test)]
mod tests {
    use crate::tools::host::fake::FakeHost;

    const MEMINFO: (&str, &str) = ("/proc/meminfo", "MemTotal:  8388608 kB\nMemFree: 1 kB");

    #[test]
    fn the_tightest_ancestor_sets_the_limits() {
        let fake = FakeHost::with(&[
            MEMINFO,
            ("/proc/self/cgroup", "0::/pods/one"),
            ("/sys/fs/cgroup/pods/memory.max", "1073741824"),
            ("/sys/fs/cgroup/pods/cpu.max", "800000 100000"),
            ("/sys/fs/cgroup/pods/one/memory.max", "max"),
            ("/sys/fs/cgroup/pods/one/cpu.max", "250000 100000"),
        ]);
        assert_eq!(fake.host.memory_bytes(), Some(1 << 30));
        assert_eq!(fake.host.cpu_quota(), Some(2));
    }

    #[test]
    fn a_first_version_container_sees_its_limits_at_the_mount_point() {
        let fake = FakeHost::with(&[
            MEMINFO,
            ("/proc/self/cgroup", "4:memory:/c/1\n2:cpu,cpuacct:/c/1"),
            ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "536870912"),
            ("/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000"),
            ("/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000"),
        ]);
        assert_eq!(fake.host.memory_bytes(), Some(512 << 20));
        assert_eq!(fake.host.cpu_quota(), Some(1));
    }

    #[test]
    fn without_limits_the_whole_machine_counts() {
        let fake = FakeHost::with(&[
            MEMINFO,
            ("/proc/self/cgroup", "1:cpu:/\n0::/"),
            ("/sys/fs/cgroup/cpu.max", "max 100000"),
            ("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1"),
            ("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000"),
        ]);
        assert_eq!(fake.host.memory_bytes(), Some(8 << 30));
        assert_eq!(fake.host.cpu_quota(), None);
    }
}
