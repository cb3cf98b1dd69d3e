//! The host's caches, which the guest is told that it has.

use std::fs;
use std::path::Path;

/// The jailer copies this into the jail.
pub const HOST_DIRECTORY: &str = "/sys/devices/system/cpu/cpu0/cache";

const LEVELS: u32 = 7;
/// CLIDR_EL1 has three bits for the kinds at each level, and later the level of coherence.
const CLIDR_KINDS: u64 = (1 << (3 * LEVELS)) - 1;
const CLIDR_COHERENCE: u32 = 24;

/// With its bit among the kinds of CLIDR_EL1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Instruction = 1,
    Data = 2,
    Unified = 4,
}

#[derive(Debug, PartialEq)]
pub struct Cache {
    pub level: u32,
    pub kind: Kind,
    pub bytes: Option<u32>,
    pub line_bytes: Option<u32>,
    pub sets: Option<u32>,
    /// How many processors share one.
    pub sharers: usize,
}

/// From the first level on. A host that knows no size has nothing to tell.
pub fn read(directory: &Path) -> Vec<Cache> {
    let read_one = |index| {
        let text = |name| fs::read_to_string(directory.join(format!("index{index}/{name}"))).ok();
        let number = |name| text(name)?.trim().trim_end_matches('K').parse::<u32>().ok();
        let level = number("level").filter(|level| (1..=LEVELS).contains(level))?;
        let map = text("shared_cpu_map").unwrap_or_default();
        let digits = map.chars().filter_map(|digit| digit.to_digit(16));
        Some(Cache {
            level,
            kind: match text("type")?.trim() {
                "Instruction" if level == 1 => Kind::Instruction,
                "Data" if level == 1 => Kind::Data,
                "Unified" => Kind::Unified,
                _ => return None,
            },
            bytes: number("size").and_then(|kib| kib.checked_mul(1024)),
            line_bytes: number("coherency_line_size"),
            sets: number("number_of_sets"),
            sharers: digits
                .map(|it| it.count_ones() as usize)
                .sum::<usize>()
                .max(1),
        })
    };
    let caches = Vec::from_iter((0..2 * LEVELS).map_while(read_one));
    match caches.iter().any(|cache| cache.bytes.is_some()) {
        true => caches,
        false => Vec::new(),
    }
}

/// KVM makes up a CLIDR_EL1, and Linux believes the device tree only where that agrees with it.
pub fn matching_clidr(caches: &[Cache], made_up: u64) -> u64 {
    let kinds = caches.iter().fold(0, |kinds, cache| {
        kinds | (cache.kind as u64) << (3 * (cache.level - 1))
    });
    let last = caches.iter().map(|cache| cache.level).max().unwrap_or(0);
    made_up & !(CLIDR_KINDS | 7 << CLIDR_COHERENCE) | kinds | u64::from(last) << CLIDR_COHERENCE
}

#[test]
fn a_servers_three_levels_are_read_and_a_host_without_sizes_has_none() {
    let directory = tempfile::tempdir().unwrap();
    let put = |index, files: &[(&str, &str)]| {
        let place = directory.path().join(format!("index{index}"));
        fs::create_dir_all(&place).unwrap();
        for (name, text) in files {
            fs::write(place.join(name), format!("{text}\n")).unwrap();
        }
    };
    put(0, &[("level", "1"), ("type", "Data")]);
    put(1, &[("level", "1"), ("type", "Instruction")]);
    put(2, &[("level", "2"), ("type", "Unified")]);
    assert_eq!(read(directory.path()), []);
    put(
        3,
        &[("level", "3"), ("type", "Unified"), ("size", "32768K")],
    );
    put(3, &[("shared_cpu_map", "0000ffff,ffffffff")]);
    let caches = read(directory.path());
    assert_eq!((caches[3].bytes, caches[3].sharers), (Some(32 << 20), 48));
    assert_eq!(matching_clidr(&caches, 0x0920_0003), 0x0b20_0123);
}
