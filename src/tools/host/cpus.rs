//! Sets of CPUs, written as the kernel writes them: `0,2-15`.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

/// The size of the C library's affinity mask.
const MAX_CPUS: usize = libc::CPU_SETSIZE as usize;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CpuSet(pub BTreeSet<usize>);

impl CpuSet {
    /// The CPUs that this process's affinity and cpuset leave it.
    pub fn allowed() -> anyhow::Result<Self> {
        let cores = core_affinity::get_core_ids().filter(|cores| !cores.is_empty());
        let cores = cores.ok_or_else(|| anyhow::anyhow!("cannot read the CPU affinity"))?;
        Ok(Self(cores.iter().map(|core| core.id).collect()))
    }

    pub fn without(&self, other: &Self) -> Self {
        Self(&self.0 - &other.0)
    }
}

impl FromStr for CpuSet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let advice = || format!("write CPUs below {MAX_CPUS} as in 2-15 or 0,2,4-7");
        let mut cpus = BTreeSet::new();
        for item in crate::tools::lists::items(text) {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            match [first, last].map(|end| end.trim().parse::<usize>()) {
                [Ok(first), Ok(last)] if first <= last && last < MAX_CPUS => {
                    cpus.extend(first..=last);
                }
                _ => return Err(advice()),
            }
        }
        (!cpus.is_empty()).then_some(Self(cpus)).ok_or_else(advice)
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus: Vec<_> = self.0.iter().collect();
        let runs = cpus.chunk_by(|a, b| **a + 1 == **b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.write_str(&runs.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_in_any_order_and_written_in_runs() {
        let cpus: CpuSet = "7, 2-4,3,0,".parse().unwrap();
        assert_eq!(cpus.to_string(), "0,2-4,7");
        for bad in ["", "4-2", ",", "a", "0-99999999999", "-1"] {
            assert!(bad.parse::<CpuSet>().is_err(), "{bad}");
        }
    }
}
