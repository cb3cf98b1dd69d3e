//! Memory that a guest goes over page by page, and checks as it does.

use std::num::NonZero;
use std::thread;

use anyhow::{Context, Result};
use memmap2::MmapMut;

use crate::system::pattern::word_at;

pub struct WorkingSet {
    memory: MmapMut,
    /// What each page was last written with.
    stamps: Vec<u32>,
}

/// What a pass changes: one page in `stride`, or none for 0.
#[derive(Clone, Copy, Default)]
pub struct Writes {
    pub stride: u32,
    pub stamp: u32,
}

fn words_per_page() -> usize {
    rustix::param::page_size() / size_of::<u64>()
}

fn content(page: u64, stamp: u32) -> u64 {
    word_at(page) ^ u64::from(stamp)
}

impl WorkingSet {
    /// This touches every page.
    pub fn new(mib: u32) -> Result<Self> {
        let bytes = usize::try_from(mib)? << 20;
        let mut memory = MmapMut::map_anon(bytes).context("cannot map the working set")?;
        let words: &mut [u64] = bytemuck::cast_slice_mut(&mut memory);
        for (page, word) in (0..).zip(words.iter_mut().step_by(words_per_page())) {
            *word = content(page, 0);
        }
        let stamps = vec![0; bytes / rustix::param::page_size()];
        Ok(Self { memory, stamps })
    }

    /// Reads a word of each page in the first `mib`, and returns whether all were intact.
    pub fn pass(&mut self, mib: u32, writes: Writes) -> bool {
        let pages = ((mib as usize) << 20) / rustix::param::page_size();
        let words = bytemuck::cast_slice_mut(&mut self.memory);
        pass(0, words, &mut self.stamps[..pages], writes)
    }

    /// As a whole [`Self::pass`], shared among this level's processors.
    pub fn pass_on_every_cpu(&mut self, writes: Writes) -> bool {
        let cpus = thread::available_parallelism().map_or(1, NonZero::get);
        let pages = self.stamps.len().div_ceil(cpus);
        let words = bytemuck::cast_slice_mut(&mut self.memory);
        let parts = (words.chunks_mut(pages * words_per_page())).zip(self.stamps.chunks_mut(pages));
        let mut parts = (0..).step_by(pages).zip(parts);
        let own = parts.next();
        thread::scope(|scope| {
            let start =
                |(first, (words, stamps))| scope.spawn(move || pass(first, words, stamps, writes));
            let others = Vec::from_iter(parts.map(start));
            own.is_none_or(|(first, (words, stamps))| pass(first, words, stamps, writes))
                && others.into_iter().all(|it| it.join().unwrap_or(false))
        })
    }
}

fn pass(first: u64, words: &mut [u64], stamps: &mut [u32], writes: Writes) -> bool {
    let firsts = words.iter_mut().step_by(words_per_page());
    let mut is_intact = true;
    for (page, (word, stamp)) in (first..).zip(firsts.zip(stamps)) {
        is_intact &= *word == content(page, *stamp);
        // The stamp also chooses which pages, so that they differ from pass to pass.
        if (page + u64::from(writes.stamp)).checked_rem(writes.stride.into()) == Some(0) {
            (*word, *stamp) = (content(page, writes.stamp), writes.stamp);
        }
    }
    is_intact
}

#[test]
fn a_page_that_has_lost_its_last_write_shows() {
    let mut set = WorkingSet::new(1).unwrap();
    let before = set.memory.to_vec();
    let writes = Writes {
        stride: 100,
        stamp: 99,
    };
    assert!(set.pass_on_every_cpu(writes) && set.pass(1, Writes::default()));
    set.memory.copy_from_slice(&before);
    assert!(!set.pass_on_every_cpu(Writes::default()));
}
