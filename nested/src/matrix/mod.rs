//! Everything that one `measure` command measures, and how it is divided.

mod boots;
mod journal;
mod runner;
mod shard;

use sha2::{Digest, Sha256};

use crate::meter::Case;
use crate::stack::Level;
pub use boots::Boot;
pub use journal::Journal;
pub use runner::{Assignment, Runner};
pub use shard::Shard;

/// One case on one stack, which becomes one run of the result file.
#[derive(Clone, Debug)]
pub struct Cell {
    /// Its place in the result file.
    pub index: usize,
    /// L0 first.
    pub levels: Vec<Level>,
    /// The names of the user's patches, if its kernel has them.
    pub patch: Option<String>,
    pub case: Case,
}

impl Cell {
    pub fn depth(&self) -> usize {
        self.levels.len() - 1
    }

    /// Equal for equal commands, on the hosts that `context` describes.
    fn fingerprint(&self, context: &str) -> String {
        let mut digest = format!("{:x}", Sha256::digest(format!("{self:?}{context}")));
        digest.truncate(16);
        digest
    }
}

/// The cells that are compared with each other: one workload at one depth. They are never
/// separated, so that no comparison spans two machines.
pub fn comparisons(cells: &[Cell]) -> impl Iterator<Item = &[Cell]> {
    cells.chunk_by(|a, b| (a.depth(), a.case.workload) == (b.depth(), b.case.workload))
}

/// Deals the comparisons out like cards, so that each hand gets its share of the deep ones.
pub fn deal(cells: &[Cell], hand: usize, hands: usize) -> Vec<Cell> {
    let dealt = comparisons(cells).skip(hand).step_by(hands);
    dealt.flatten().cloned().collect()
}
