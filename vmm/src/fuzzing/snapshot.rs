//! Snapshots that are damaged, or forged with valid checksums.

use std::fs;
use std::os::unix::fs::FileExt;

use serde_json::json;

use super::choices::Choices;
use super::host_side::KINDS;
use super::json::mutate;
use super::registers::{CLOCK_AND_SERIAL, access};
use super::rings::Driver;
use crate::config::VmConfig;
use crate::devices::virtio::testing::TRANSPORTS;
use crate::memory::Frozen;
use crate::snapshot::state::{MachineState, VcpuState};
use crate::snapshot::{MemorySource, Overrides, Snapshot, memory_file, state_file};

/// A pair of files is refused, or gives the memory that was saved.
pub fn snapshot_files(choices: &mut Choices) -> bool {
    let directory = tempfile::tempdir().unwrap();
    let [state, memory] = ["state", "memory"].map(|name| directory.path().join(name));
    let mut ram = vec![0; 1 << 20];
    ram[choices.below(1 << 20)] = 1;
    let file = fs::File::create(&memory).unwrap();
    let fingerprint = memory_file::write(&file, &Frozen::new(&ram, Vec::new())).unwrap();
    let place = choices.pick(&[0, (1 << 20) - 32]) + choices.below(64) as u64;
    match choices.below(8) {
        0 => file.set_len(place).unwrap(),
        1 => file.write_all_at(choices.bytes(4), place).unwrap(),
        _ => {}
    }

    let mut config = VmConfig::default();
    config.machine_config.mem_size_mib = 1;
    let machine = MachineState {
        vcpus: vec![VcpuState {
            registers: vec![(1, vec![2])],
            ..Default::default()
        }],
        ..Default::default()
    };
    let mut contents =
        json!({"config": config, "transport": "Pci", "memory": fingerprint, "machine": machine});
    mutate(&mut contents, choices);
    let is_forged = contents["memory"] != json!(fingerprint);
    let mut bytes = state_file::frame(1, contents.to_string().as_bytes());
    choices.damage(&mut bytes);
    fs::write(&state, bytes).unwrap();

    let (path, is_trusted) = (memory, false);
    let memory = MemorySource::File { path, is_trusted };
    let Ok(mut snapshot) = Snapshot::open(&state, &memory, &Overrides::default()) else {
        return false;
    };
    assert!(is_forged || snapshot.ram.bytes_mut() == ram);
    true
}

/// A device that accepts a forged state can then be driven like any other.
pub fn snapshot_devices(choices: &mut Choices) -> bool {
    let mut old = Driver::new(choices.pick(&TRANSPORTS), choices.pick(&KINDS), choices);
    for _ in 0..choices.below(6) {
        old.step(choices);
    }
    let forge = |state: &mut _| {
        if choices.any() {
            mutate(state, choices);
        }
    };
    let Ok(mut new) = old.migrate(forge) else {
        return false;
    };
    while choices.remain() {
        new.step(choices);
        access(&new.guest, &CLOCK_AND_SERIAL, choices);
    }
    new.guest.events.pause();
    new.guest.bus.save();
    new.host.check();
    true
}
