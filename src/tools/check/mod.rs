//! `whittle check`: compares the machine with what a broker wants. It changes nothing.

mod disk;
mod process;

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Result, ensure};

use super::host::{CpuSet, Host, Knob, Reading, nearest_existing};
use super::placement::Target;
use super::units::parse_size;
use crate::model::Limits;

#[derive(clap::Args)]
pub struct Check {
    /// Also measure durable writes, with up to 256 MiB in a temporary file
    #[arg(long)]
    disk: bool,
    /// The room on the disk below which the broker refuses records [default: the broker's]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    min_free_space: Option<u64>,
    #[command(flatten)]
    target: Target,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Status {
    Ok,
    /// The broker runs, but slower or less steadily than it could.
    Warn,
    /// The broker does not run.
    Fail,
    NotApplicable,
}

impl Status {
    fn ok_if(good: bool, otherwise: Self) -> Self {
        if good { Self::Ok } else { otherwise }
    }
}

struct Row {
    status: Status,
    name: String,
    found: String,
    wanted: String,
    why: &'static str,
}

impl Row {
    /// `finding` is `None` where the machine has no such thing.
    fn new(name: &str, wanted: &str, why: &'static str, finding: Option<(Status, String)>) -> Self {
        let (status, found) = finding.unwrap_or((Status::NotApplicable, "not applicable".into()));
        Self {
            status,
            name: name.into(),
            found,
            wanted: wanted.into(),
            why,
        }
    }
}

impl From<Knob> for Row {
    fn from(knob: Knob) -> Self {
        let (good, bad): (Vec<&Reading>, _) = knob.readings.iter().partition(|it| it.good);
        let finding = match (bad.first(), good.first()) {
            (Some(first), None) => Some((Status::Warn, first.found.clone())),
            (Some(first), Some(_)) => {
                let share = format!("{} ({} of {})", first.found, bad.len(), knob.readings.len());
                Some((Status::Warn, share))
            }
            (None, first) => first.map(|first| (Status::Ok, first.found.clone())),
        };
        Self::new(&knob.name, &knob.wanted, knob.why, finding)
    }
}

impl Check {
    pub fn run(self) -> Result<()> {
        let (host, place) = (self.target.host()?, &self.target.placement);
        let is_mounted_host = host.locate("/") != Path::new("/");
        let directory = nearest_existing(&host.locate(std::path::absolute(&place.data_dir)?));
        let reserve_bytes = self
            .min_free_space
            .unwrap_or(Limits::default().min_free_bytes);
        let mut rows = vec![
            kernel(&host),
            process::io_uring(),
            process::locked_memory(),
            process::open_files(),
            file_system(&host, &place.data_dir),
            disk::direct_io(&directory, is_mounted_host),
            disk::free_space(&directory, reserve_bytes),
        ];
        rows.extend(tunables(&host, &place.data_dir, place.cpus.as_ref()));
        if self.disk && rows.iter().all(|row| row.status != Status::Fail) {
            rows.extend(disk::measure(&directory)?);
        }
        let out = &mut io::stdout();
        writeln!(out, "For the data directory {:?}:\n", place.data_dir)?;
        out.write_all(table(&rows).as_bytes())?;
        let failed = rows.iter().filter(|row| row.status == Status::Fail);
        let failed: Vec<_> = failed.map(|row| row.name.as_str()).collect();
        ensure!(
            failed.is_empty(),
            "the broker cannot run here: see {}",
            failed.join(", ")
        );
        Ok(())
    }
}

fn kernel(host: &Host) -> Row {
    let finding = host.read("/proc/sys/kernel/osrelease").map(|release| {
        let numbers = release.split(|c: char| !c.is_ascii_digit()).take(2);
        let version: Vec<u32> = numbers.filter_map(|it| it.parse().ok()).collect();
        (Status::ok_if(version >= vec![5, 8], Status::Fail), release)
    });
    let why = "older ones lack io_uring operations that the shards use";
    Row::new("kernel", "5.8 or later", why, finding)
}

fn file_system(host: &Host, data_dir: &Path) -> Row {
    let finding = host.mount_of(data_dir).map(|mount| {
        let good = matches!(mount.file_system.as_str(), "xfs" | "ext4");
        (Status::ok_if(good, Status::Warn), mount.file_system)
    });
    let why = "they preallocate, and write in place without blocking";
    Row::new("file system", "xfs or ext4", why, finding)
}

fn tunables(host: &Host, data_dir: &Path, cpus: Option<&CpuSet>) -> Vec<Row> {
    let knobs = host.knobs(data_dir, cpus).into_iter();
    let mut rows: Vec<_> = knobs.map(Row::from).collect();
    let finding = host
        .spare_cpus(cpus)
        .map(|_| match host.runs("irqbalance") {
            true => (Status::Warn, "running".into()),
            false => (Status::Ok, "not running".into()),
        });
    let why = "it moves interrupts back onto the shards' cores";
    rows.push(Row::new("irqbalance", "not running", why, finding));
    rows
}

fn table(rows: &[Row]) -> String {
    let cells = rows.iter().map(|row| {
        let status = match row.status {
            Status::Ok => "ok",
            Status::Warn => "warn",
            Status::Fail => "FAIL",
            Status::NotApplicable => "-",
        };
        [status, &row.name, &row.found, &row.wanted, row.why]
    });
    let heading = ["", "CHECK", "FOUND", "WANTED", "WHY"];
    let lines: Vec<_> = [heading].into_iter().chain(cells).collect();
    let width = |column: usize| lines.iter().map(|it| it[column].chars().count()).max();
    let [a, b, c, d] = [0, 1, 2, 3].map(|column| width(column).unwrap_or(0));
    let line = |[status, name, found, wanted, why]: &[&str; 5]| {
        format!("{status:a$}  {name:b$}  {found:c$}  {wanted:d$}  {why}\n")
    };
    lines.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tools::host::fake::FakeHost;

    #[test]
    fn an_untuned_server_is_told_what_is_wrong() {
        let fake = FakeHost::untuned_server();
        fake.write("/proc/812/comm", "irqbalance");
        let cpus = "0-2".parse().unwrap();
        let mut rows = tunables(&fake.host, FakeHost::DATA_DIR.as_ref(), Some(&cpus));
        rows.retain(|row| row.status == Status::Warn);
        let found = rows
            .iter()
            .map(|row| format!("{}: {}", row.name, row.found));
        assert_eq!(
            found.collect::<Vec<_>>(),
            [
                "nvme0n1 scheduler: kyber",
                "nvme0n1 write cache: write back",
                "CPU governor: powersave",
                "clocksource: hpet",
                "network IRQ affinity: 0-3 (1 of 2)",
                "transparent huge pages: always",
                "vm.swappiness: 60",
                "net.core.somaxconn: 128",
                "irqbalance: running",
            ]
        );
    }

    #[test]
    fn a_knob_that_the_machine_lacks_is_not_applicable() {
        let rows = tunables(&FakeHost::with(&[]).host, "/data".as_ref(), None);
        assert_eq!(table(&rows).matches("not applicable").count(), rows.len());
        assert!(rows.iter().any(|row| row.name == "disk scheduler"));
    }

    #[test]
    fn kernel_versions_compare_as_numbers() {
        for (release, status) in [("5.4.0-9", Status::Fail), ("5.15.0", Status::Ok)] {
            let fake = FakeHost::with(&[("/proc/sys/kernel/osrelease", release)]);
            assert_eq!(kernel(&fake.host).status, status);
        }
    }
}
