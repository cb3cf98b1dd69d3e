//! Names the level that has run out of memory, which is seldom the one that is seen to fail.

use std::fs;

use nestvm_protocol::NodeId;

use super::console::ConsoleLogs;
use super::launch::Launch;

/// What a kernel prints, or an agent says, when that has happened. A control group's has no capital.
const SIGNS: [&str; 3] = [
    "Out of memory",
    "System is deadlocked on memory",
    "Initramfs unpacking failed: write error",
];

/// A hypervisor's files are in its RAM.
const FILES_ARE_FULL: &str = "No space left on device";

/// A hypervisor that times its guests quotes their consoles after these words.
const QUOTE: &str = "its guest has said";

/// Each level's RAM in MiB, L0 first. A real host has `None`.
pub struct MemorySizes(Vec<Option<u32>>);

impl MemorySizes {
    pub fn of(launch: &Launch) -> Self {
        let size = |level| Some(launch.startup.machine_of(level)?.config.memory.mib);
        Self((0..=launch.depth()).map(size).collect())
    }

    /// The level that is at fault when `level` fails with `cause`, and what to say of it.
    pub fn blame(&self, logs: &ConsoleLogs, level: usize, cause: String) -> (usize, String) {
        if let Some(above) = (0..level).find(|above| has_run_out(logs, *above)) {
            let advice = self.advice(above);
            return (above, format!("it could not hold L{level}\n  {advice}"));
        }
        let is_of_guest = cause.split_once(QUOTE).is_some_and(|it| shows_sign(it.1));
        if is_of_guest && level + 1 < self.0.len() {
            return (level, format!("{cause}\n  {}", self.advice(level + 1)));
        }
        let has_files_in_ram = level + 1 < self.0.len() && self.0[level].is_some();
        let is_full = has_files_in_ram && cause.contains(FILES_ARE_FULL);
        match is_full || shows_sign(&cause) || has_run_out(logs, level) {
            true => (level, format!("{cause}\n  {}", self.advice(level))),
            false => (level, cause),
        }
    }

    /// For work that has ended by itself, perhaps because a kernel killed a part of it.
    pub fn warning(&self, logs: &ConsoleLogs) -> Option<String> {
        let level = (0..self.0.len()).find(|level| has_run_out(logs, *level))?;
        Some(self.advice(level))
    }

    fn advice(&self, level: usize) -> String {
        let Some(mib) = self.0[level] else {
            return format!("L{level} ran out of memory; free some there, or lower --memory");
        };
        let cure = match level + 1 == self.0.len() {
            true => "raise --memory".into(),
            false => format!("set a larger `memory` under [level.{level}] in a --stack file"),
        };
        format!("L{level} ran out of memory with {mib} MiB; {cure}")
    }
}

fn shows_sign(text: &str) -> bool {
    SIGNS.iter().any(|sign| text.contains(sign))
}

fn has_run_out(logs: &ConsoleLogs, level: usize) -> bool {
    fs::read(logs.path(NodeId::first(level)))
        .is_ok_and(|log| shows_sign(&String::from_utf8_lossy(&log)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_level_that_ran_out_is_named_with_its_cure() {
        let cache = tempfile::tempdir().unwrap();
        let mut logs =
            ConsoleLogs::create(None, cache.path(), &[0, 1, 2, 3].map(NodeId::first)).unwrap();
        let sizes = MemorySizes(vec![None, Some(934), Some(720), Some(512)]);
        let blame = |logs: &_, level, cause: &str| sizes.blame(logs, level, cause.into());

        let of_a_group = b"Memory cgroup out of memory: Killed process 7\r\n";
        logs.append(NodeId::first(3), of_a_group).unwrap();
        assert_eq!(sizes.warning(&logs), None);
        for level in [0, 3] {
            assert_eq!(blame(&logs, level, FILES_ARE_FULL).1, FILES_ARE_FULL);
        }
        assert!(blame(&logs, 1, FILES_ARE_FULL).1.contains("[level.1]"));
        let quoted = blame(&logs, 2, "its guest has said `Out of memory`").1;
        assert!(quoted.ends_with("L3 ran out of memory with 512 MiB; raise --memory"));

        let killing = b"[ 1.5] Out of memory: Killed process 41 (nestvm-vmm)\r\n";
        logs.append(NodeId::first(3), killing).unwrap();
        assert!(sizes.warning(&logs).unwrap().ends_with("raise --memory"));
        logs.append(NodeId::first(2), killing).unwrap();
        let (level, words) = blame(&logs, 3, "its VMM ended with signal: 9");
        assert_eq!(level, 2);
        assert!(words.contains("720 MiB; set a larger `memory` under [level.2]"));
    }
}
