//! Sums KVM's statistics over a VM and its vCPUs.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::Arc;

use crate::counters::TrapCounters;
use crate::kvm_file::StatsFile;
use crate::names;

/// The statistics of a VM and all its vCPUs.
#[derive(Clone)]
pub struct Statistics(Arc<[StatsFile]>);

impl Statistics {
    /// Takes a file for each, in KVM's binary statistics format.
    pub fn new(files: Vec<File>) -> io::Result<Self> {
        let files = files.into_iter().map(StatsFile::new);
        files.collect::<io::Result<_>>().map(Self)
    }

    /// Their sum, as it is now.
    pub fn read(&self) -> io::Result<TrapCounters> {
        sum(&self.0)
    }
}

fn add(counts: &mut BTreeMap<String, u64>, name: impl FnOnce() -> String, count: u64) {
    if count > 0 {
        *counts.entry(name()).or_default() += count;
    }
}

fn sum(vcpus: &[StatsFile]) -> io::Result<TrapCounters> {
    let mut total = TrapCounters::default();
    for vcpu in vcpus {
        let statistics = vcpu.read()?;
        let ids = statistics
            .iter()
            .find(|(name, _)| *name == "trap_sysreg_id");
        let ids = ids.map_or(&[][..], |(_, ids)| ids);
        for (name, values) in &statistics {
            match (*name, values.as_slice()) {
                ("trap_class", counts) => {
                    total.complete = true;
                    for (class, count) in counts.iter().enumerate() {
                        add(
                            &mut total.by_class,
                            || names::exception_class(class),
                            *count,
                        );
                    }
                }
                ("trap_sysreg", counts) => {
                    for (id, count) in ids.iter().zip(counts) {
                        add(&mut total.by_sysreg, || names::system_register(*id), *count);
                    }
                }
                ("trap_irq", &[count]) => add(&mut total.by_class, || "IRQ".into(), count),
                ("trap_serror", &[count]) => add(&mut total.by_class, || "SERROR".into(), count),
                ("trap_sysreg_other", &[count]) => {
                    add(&mut total.by_sysreg, || "other".into(), count)
                }
                (name, &[count]) => add(&mut total.events, || name.into(), count),
                _ => {}
            }
        }
    }
    let exits = total.events.get("exits").copied().unwrap_or(0);
    total.traps = total.by_class.values().sum();
    // A host without VHE has the counters, but its world switch does not feed them.
    if total.traps == 0 && exits > 0 {
        total.complete = false;
        total.traps = exits;
    }
    Ok(total)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use serde_json::json;

    use super::*;

    const MDSCR_EL1: u64 = 2 << 19 | 2 << 8 | 2 << 5;
    const UNNAMED: u64 = 3 << 19 | 7 << 16 | 15 << 12 | 1 << 8 | 2 << 5;

    /// A file as KVM lays it out. `blocking` is a gauge, as it is there.
    fn vcpu(statistics: &[(&str, &[u64])]) -> File {
        let word = |value: usize| u32::try_from(value).unwrap().to_le_bytes();
        let (mut descriptors, mut data) = (Vec::new(), Vec::new());
        for (name, values) in statistics {
            let fields = [
                usize::from(*name == "blocking"),
                values.len() << 16,
                data.len(),
                0,
            ];
            descriptors.extend(fields.map(word).as_flattened());
            descriptors.extend(format!("{name:\0<48}").bytes());
            data.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        }
        let header = [0, 48, statistics.len(), 24, 24, 24 + descriptors.len()].map(word);
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&[header.as_flattened(), &descriptors, &data].concat())
            .unwrap();
        file
    }

    fn summed(vcpus: Vec<File>) -> serde_json::Value {
        json!(Statistics::new(vcpus).unwrap().read().unwrap())
    }

    #[test]
    fn vcpus_are_summed_by_name_whatever_their_slots() {
        let mut classes = [0; 64];
        (classes[0x18], classes[0x24]) = (6, 1);
        let with_table = |ids: &[u64], counts: &[u64]| {
            vcpu(&[
                ("exits", &[3]),
                ("blocking", &[1]),
                ("fp_save", &[0]),
                ("trap_class", &classes),
                ("trap_irq", &[2]),
                ("trap_sysreg_id", ids),
                ("trap_sysreg", counts),
                ("trap_sysreg_other", &[1]),
            ])
        };
        let vcpus = vec![
            with_table(&[MDSCR_EL1, 0], &[5, 0]),
            with_table(&[UNNAMED, MDSCR_EL1], &[1, 4]),
        ];
        let expected = json!({
            "complete": true,
            "traps": 18,
            "by_class": {"SYS64": 12, "DABT_LOW": 2, "IRQ": 4},
            "by_sysreg": {"MDSCR_EL1": 9, "S3_7_C15_C1_2": 1, "other": 2},
            "events": {"exits": 6},
        });
        assert_eq!(summed(vcpus), expected);
    }

    #[test]
    fn without_working_counters_exits_stand_in() {
        let stock = vcpu(&[("exits", &[7])]);
        let unfed = vcpu(&[("exits", &[7]), ("trap_class", &[0; 64])]);
        for file in [stock, unfed] {
            let counters = summed(vec![file]);
            assert_eq!(
                (&counters["complete"], &counters["traps"]),
                (&json!(false), &json!(7))
            );
        }
    }
}
