//! `whittle tune`: changes kernel settings, and puts them back.
//!
//! The earlier values are recorded before the first is changed. The record is under `/run`
//! because a reboot forgets it together with the settings.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};

use super::host::{CpuSet, Host};
use super::placement::Target;

const RECORD: &str = "/run/whittle-tune.json";

/// What each changed file held before `tune` first wrote to it.
type Originals = BTreeMap<String, String>;

#[derive(clap::Args)]
pub struct Tune {
    /// Make the changes. This needs root, and lasts until the next boot
    #[arg(long, conflicts_with = "revert")]
    apply: bool,
    /// Put back what --apply replaced
    #[arg(long)]
    revert: bool,
    #[command(flatten)]
    target: Target,
}

struct Change {
    path: String,
    from: String,
    to: String,
}

impl Tune {
    pub fn run(self) -> Result<()> {
        let (host, out) = (self.target.host()?, &mut io::stdout());
        if self.revert {
            return revert(&host, out);
        }
        let place = &self.target.placement;
        let changes = plan(&host, &place.data_dir, place.cpus.as_ref());
        if changes.is_empty() {
            writeln!(out, "Nothing to change.")?;
        } else if self.apply {
            apply(&host, &changes, out)?;
        } else {
            for Change { path, from, to } in &changes {
                writeln!(out, "{path}: {from} -> {to}")?;
            }
            writeln!(out, "Nothing was changed. Run again with --apply.")?;
        }
        Ok(())
    }
}

fn plan(host: &Host, data_dir: &Path, cpus: Option<&CpuSet>) -> Vec<Change> {
    let knobs = host.knobs(data_dir, cpus).into_iter();
    let changes = knobs.flat_map(|knob| knob.readings).filter_map(|reading| {
        Some(Change {
            to: reading.remedy?,
            path: reading.path,
            from: reading.found,
        })
    });
    changes.collect()
}

fn apply(host: &Host, changes: &[Change], out: &mut impl Write) -> Result<()> {
    let mut originals = load(host)?;
    let earlier = originals.clone();
    for Change { path, from, .. } in changes {
        originals.entry(path.clone()).or_insert(from.clone());
    }
    store(host, &originals)?;
    let (failed, report) = write_all(host, changes);
    originals.retain(|path, _| earlier.contains_key(path) || !failed.contains(path));
    store(host, &originals)?;
    out.write_all(report.as_bytes())?;
    ensure!(
        failed.is_empty(),
        "{} of {} settings could not be changed",
        failed.len(),
        changes.len()
    );
    Ok(())
}

fn revert(host: &Host, out: &mut impl Write) -> Result<()> {
    let mut originals = load(host)?;
    if originals.is_empty() {
        return Ok(writeln!(out, "Nothing to revert.")?);
    }
    // A file that is gone belonged to a device that is gone.
    let changes = originals
        .iter()
        .filter(|(path, _)| host.locate(path).exists());
    let changes = changes.map(|(path, original)| Change {
        path: path.clone(),
        from: host.setting(path).unwrap_or_default(),
        to: original.clone(),
    });
    let (failed, report) = write_all(host, &changes.collect::<Vec<_>>());
    originals.retain(|path, _| failed.contains(path));
    store(host, &originals)?;
    out.write_all(report.as_bytes())?;
    ensure!(
        failed.is_empty(),
        "{} settings could not be put back; {RECORD} still lists them",
        failed.len()
    );
    Ok(())
}

/// Tries every change. Returns the paths that failed, and a line on each change.
fn write_all(host: &Host, changes: &[Change]) -> (Vec<String>, String) {
    let (mut failed, mut report) = (Vec::new(), String::new());
    for Change { path, from, to } in changes {
        let mut options = fs::File::options();
        let file = options.write(true).truncate(true).open(host.locate(path));
        match file.and_then(|mut file| file.write_all(format!("{to}\n").as_bytes())) {
            Ok(()) => report += &format!("{path}: {from} -> {to}\n"),
            Err(error) => {
                report += &format!("{path}: stays {from}, not {to}: {error}\n");
                failed.push(path.clone());
            }
        }
    }
    (failed, report)
}

fn load(host: &Host) -> Result<Originals> {
    let text = match fs::read(host.locate(RECORD)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Originals::new()),
        text => text.with_context(|| format!("cannot read {RECORD}"))?,
    };
    let originals: Originals = serde_json::from_slice(&text)
        .with_context(|| format!("{RECORD} is damaged; remove it, or reboot to start afresh"))?;
    for path in originals.keys().map(Path::new) {
        let in_kernel = path.starts_with("/sys") || path.starts_with("/proc");
        ensure!(
            in_kernel && !path.components().any(|it| it == Component::ParentDir),
            "{RECORD} names {path:?}, which is not a kernel setting"
        );
    }
    Ok(originals)
}

fn store(host: &Host, originals: &Originals) -> Result<()> {
    let record = host.locate(RECORD);
    let replace = || {
        if originals.is_empty() {
            return fs::remove_file(&record);
        }
        let draft = record.with_extension("new");
        fs::create_dir_all(host.locate("/run"))?;
        fs::write(&draft, serde_json::to_vec_pretty(originals)?)?;
        fs::rename(draft, &record)
    };
    replace().with_context(|| format!("cannot write {RECORD}; run this as root"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tools::host::fake::FakeHost;

    const SWAPPINESS: &str = "/proc/sys/vm/swappiness";

    fn planned(fake: &FakeHost) -> Vec<Change> {
        let cpus = "2-3".parse().unwrap();
        plan(&fake.host, FakeHost::DATA_DIR.as_ref(), Some(&cpus))
    }

    #[test]
    fn apply_changes_exactly_what_is_wrong_and_revert_puts_it_back() {
        let fake = FakeHost::untuned_server();
        let before = fake.snapshot();
        apply(&fake.host, &planned(&fake), &mut io::sink()).unwrap();
        let mut changed = fake.snapshot();
        changed.retain(|path, value| before.get(path) != Some(value) && path != RECORD);
        let changed: Vec<_> = changed
            .iter()
            .map(|(at, to)| format!("{at}={to}"))
            .collect();
        assert_eq!(
            changed,
            [
                "/proc/irq/40/smp_affinity_list=0",
                "/proc/irq/41/smp_affinity_list=1",
                "/proc/sys/net/core/somaxconn=4096",
                "/proc/sys/vm/swappiness=1",
                "/sys/block/nvme0n1/queue/scheduler=none",
                "/sys/devices/system/clocksource/clocksource0/current_clocksource=tsc",
                "/sys/devices/system/cpu/cpufreq/policy0/scaling_governor=performance",
                "/sys/kernel/mm/transparent_hugepage/enabled=madvise",
            ]
        );
        assert!(planned(&fake).is_empty());
        revert(&fake.host, &mut io::sink()).unwrap();
        assert_eq!(fake.snapshot(), before);
    }

    #[test]
    fn a_second_apply_keeps_the_first_originals() {
        let fake = FakeHost::untuned_server();
        apply(&fake.host, &planned(&fake), &mut io::sink()).unwrap();
        fake.write(SWAPPINESS, "30");
        apply(&fake.host, &planned(&fake), &mut io::sink()).unwrap();
        revert(&fake.host, &mut io::sink()).unwrap();
        assert_eq!(fake.host.read(SWAPPINESS).unwrap(), "60");
    }

    #[test]
    fn one_setting_that_fails_is_reported_and_stops_no_other() {
        let fake = FakeHost::untuned_server();
        let (changes, mut report) = (planned(&fake), Vec::new());
        let broken = &changes[0].path;
        fs::remove_file(fake.host.locate(broken)).unwrap();
        let error = apply(&fake.host, &changes, &mut report).unwrap_err();
        assert_eq!(error.to_string(), "1 of 8 settings could not be changed");
        assert!(report.starts_with(format!("{broken}: stays kyber").as_bytes()));
        assert_eq!(fake.host.read(SWAPPINESS).unwrap(), "1");
        assert!(!load(&fake.host).unwrap().contains_key(broken));
    }

    #[test]
    fn nothing_changes_unless_the_originals_can_be_recorded() {
        let fake = FakeHost::untuned_server();
        fake.write("/run/whittle-tune.new/in-the-way", "");
        let before = fake.snapshot();
        apply(&fake.host, &planned(&fake), &mut io::sink()).unwrap_err();
        assert_eq!(fake.snapshot(), before);
    }

    #[test]
    fn revert_writes_only_to_kernel_settings() {
        let fake = FakeHost::with(&[("/etc/motd", "hello"), ("/sys/x", "")]);
        fake.write(RECORD, r#"{"/sys/../etc/motd": "bye"}"#);
        let error = revert(&fake.host, &mut io::sink()).unwrap_err();
        assert!(error.to_string().contains("not a kernel setting"));
        assert_eq!(fake.host.read("/etc/motd").unwrap(), "hello");
    }
}
