//! The kernel settings that matter to a broker: what `check` reports and `tune` changes.

use std::path::Path;

use super::{CpuSet, Host};

const MIN_BACKLOG: u64 = 4096;

/// One concern. It may span many files, as a governor does with one for each core.
pub struct Knob {
    pub name: String,
    pub wanted: String,
    pub why: &'static str,
    /// Empty where the machine has no such setting.
    pub readings: Vec<Reading>,
}

pub struct Reading {
    pub path: String,
    pub found: String,
    pub good: bool,
    /// What to write to make it good, where that is both possible and safe.
    pub remedy: Option<String>,
}

impl Knob {
    fn new(
        name: impl Into<String>,
        wanted: impl Into<String>,
        why: &'static str,
        readings: impl IntoIterator<Item = Reading>,
    ) -> Self {
        Self {
            name: name.into(),
            wanted: wanted.into(),
            why,
            readings: readings.into_iter().collect(),
        }
    }
}

impl Host {
    /// The settings for a broker with this data directory, whose shards run on `cpus` or on all.
    pub fn knobs(&self, data_dir: &Path, cpus: Option<&CpuSet>) -> Vec<Knob> {
        let mut disks: Vec<_> = self.disks_of(data_dir).into_iter().map(Some).collect();
        if disks.is_empty() {
            disks.push(None);
        }
        let disks = disks.iter().map(Option::as_deref);
        let mut knobs: Vec<_> = disks.flat_map(|disk| self.disk_knobs(disk)).collect();
        knobs.extend([
            self.governor(),
            self.clocksource(),
            self.interrupts(cpus),
            Knob::new(
                "transparent huge pages",
                "madvise or never",
                "always stalls a shard to compact memory, and inflates its use",
                self.reading(
                    "/sys/kernel/mm/transparent_hugepage/enabled",
                    |found| found != "always",
                    Some("madvise"),
                ),
            ),
            Knob::new(
                "vm.swappiness",
                "at most 1",
                "one page in swap stalls every partition of its shard",
                self.reading(
                    "/proc/sys/vm/swappiness",
                    |found| matches!(found, "0" | "1"),
                    Some("1"),
                ),
            ),
            self.backlog("net.core.somaxconn"),
            self.backlog("net.ipv4.tcp_max_syn_backlog"),
        ]);
        knobs
    }

    fn reading(
        &self,
        path: &str,
        good: impl Fn(&str) -> bool,
        remedy: Option<&str>,
    ) -> Option<Reading> {
        let found = self.setting(path)?;
        let good = good(&found);
        Some(Reading {
            path: path.to_owned(),
            remedy: remedy.filter(|_| !good).map(str::to_owned),
            found,
            good,
        })
    }

    /// `choice`, if the menu in the file at `path` has it.
    fn offered<'a>(&self, path: &str, choice: &'a str) -> Option<&'a str> {
        let menu = self.read(path)?;
        let mut items = menu.split([' ', '[', ']']);
        items.any(|item| item == choice).then_some(choice)
    }

    fn disk_knobs(&self, disk: Option<&str>) -> [Knob; 2] {
        let file = |name| Some(format!("/sys/block/{}/queue/{name}", disk?));
        // Virtual disks claim to rotate, whatever is behind them.
        let spins = disk.is_some_and(|name| name.starts_with("sd"))
            && file("rotational").and_then(|it| self.read(it)).as_deref() == Some("1");
        let scheduler = if spins { "mq-deadline" } else { "none" };
        let disk = disk.unwrap_or("disk");
        [
            Knob::new(
                format!("{disk} scheduler"),
                scheduler,
                "sorting requests only adds latency, unless the disk spins",
                file("scheduler").and_then(|path| {
                    self.reading(&path, |it| it == scheduler, self.offered(&path, scheduler))
                }),
            ),
            // Writing this file only stops the kernel's flushes, which would lose data.
            Knob::new(
                format!("{disk} write cache"),
                "write through",
                "a volatile cache is safe, but each commit waits for its flush",
                file("write_cache")
                    .and_then(|path| self.reading(&path, |it| it == "write through", None)),
            ),
        ]
    }

    fn governor(&self) -> Knob {
        let root = "/sys/devices/system/cpu/cpufreq";
        let readings = self.list(root).into_iter().filter_map(|policy| {
            let menu = format!("{root}/{policy}/scaling_available_governors");
            let path = format!("{root}/{policy}/scaling_governor");
            let remedy = self.offered(&menu, "performance");
            self.reading(&path, |found| found == "performance", remedy)
        });
        let why = "a core that has slowed down answers its next request late";
        Knob::new("CPU governor", "performance", why, readings)
    }

    fn clocksource(&self) -> Knob {
        const FAST: [&str; 4] = [
            "tsc",
            "arch_sys_counter",
            "kvm-clock",
            "hyperv_clocksource_tsc_page",
        ];
        let root = "/sys/devices/system/clocksource/clocksource0";
        let menu = format!("{root}/available_clocksource");
        let best = FAST.iter().find_map(|name| self.offered(&menu, name));
        let path = format!("{root}/current_clocksource");
        Knob::new(
            "clocksource",
            best.unwrap_or("tsc"),
            "a slow source makes a system call of each look at the clock",
            self.reading(&path, |found| FAST.contains(&found), best),
        )
    }

    /// The CPUs that run no shard.
    pub fn spare_cpus(&self, shards: Option<&CpuSet>) -> Option<CpuSet> {
        let online: CpuSet = self.read("/sys/devices/system/cpu/online")?.parse().ok()?;
        Some(online.without(shards?)).filter(|spare| !spare.0.is_empty())
    }

    /// Deals the network cards' interrupts out to the spare CPUs. NVMe's are left alone: the
    /// kernel ties each to the cores that submit to its queue.
    fn interrupts(&self, shards: Option<&CpuSet>) -> Knob {
        let name = "network IRQ affinity";
        let why = "interrupts preempt shards; --cpus leaves cores for them";
        let Some(spare) = self.spare_cpus(shards) else {
            return Knob::new(name, "cores without a shard", why, None);
        };
        let mut irqs = Vec::new();
        for card in self.list("/sys/class/net") {
            // A virtio card's interrupts belong to the PCI device above it.
            let lists = ["device/msi_irqs", "device/../msi_irqs"]
                .map(|place| self.list(format!("/sys/class/net/{card}/{place}")));
            let own = lists.into_iter().find(|list| !list.is_empty());
            let new = own.into_iter().flatten().filter(|irq| !irqs.contains(irq));
            irqs.extend(new.collect::<Vec<_>>());
        }
        let on_spare = |found: &str| {
            found
                .parse::<CpuSet>()
                .is_ok_and(|it| it.0.is_subset(&spare.0))
        };
        let dealt = irqs.iter().zip(spare.0.iter().cycle());
        let readings = dealt.filter_map(|(irq, cpu)| {
            let path = format!("/proc/irq/{irq}/smp_affinity_list");
            self.reading(&path, on_spare, Some(&cpu.to_string()))
        });
        Knob::new(name, format!("within {spare}"), why, readings)
    }

    fn backlog(&self, sysctl: &str) -> Knob {
        Knob::new(
            sysctl,
            format!("at least {MIN_BACKLOG}"),
            "after a restart all clients connect at once",
            self.reading(
                &format!("/proc/sys/{}", sysctl.replace('.', "/")),
                |found| found.parse().is_ok_and(|size: u64| size >= MIN_BACKLOG),
                Some(&MIN_BACKLOG.to_string()),
            ),
        )
    }
}
