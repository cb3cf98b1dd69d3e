//! Which pages of RAM differ from the last snapshot.

use std::io;
use std::num::NonZero;
use std::ops::Range;
use std::sync::OnceLock;

use vm_memory::bitmap::AtomicBitmap;

const WORD_BITS: usize = u64::BITS as usize;

/// The changes that KVM cannot see, and those that it has reported but no snapshot holds yet.
pub struct Changes {
    ram_len: usize,
    page: usize,
    /// Whether writes are noted, here and in KVM.
    is_tracked: bool,
    /// Most VMs never need it.
    pages: OnceLock<AtomicBitmap>,
}

impl Changes {
    pub fn new(ram_len: usize, page: usize, is_tracked: bool) -> Self {
        Self {
            ram_len,
            page,
            is_tracked,
            pages: OnceLock::new(),
        }
    }

    pub fn is_tracked(&self) -> bool {
        self.is_tracked
    }

    /// Without tracking, a written page is known by being resident.
    pub fn note_write(&self, range: Range<usize>) {
        if self.is_tracked {
            self.note(range);
        }
    }

    pub fn note(&self, range: Range<usize>) {
        let page = NonZero::new(self.page).expect("a page has a size");
        let pages = (self.pages).get_or_init(|| AtomicBitmap::new(self.ram_len, page));
        pages.set_addr_range(range.start, range.len());
    }

    /// Undoes [`Changes::take`] for a snapshot that has failed, so that the next holds them too.
    pub fn put_back(&self, ranges: &[Range<usize>]) {
        ranges.iter().cloned().for_each(|range| self.note(range));
    }

    /// Returns and forgets what has been noted, together with `others`, which has a bit per page.
    pub fn take(&self, mut others: Vec<u64>) -> Vec<Range<usize>> {
        let noted = self.pages.get().map(AtomicBitmap::get_and_reset);
        others.resize((self.ram_len / self.page).div_ceil(WORD_BITS), 0);
        for (word, noted) in others.iter_mut().zip(noted.unwrap_or_default()) {
            *word |= noted;
        }
        let mut ranges: Vec<Range<usize>> = Vec::new();
        for (index, mut word) in others.into_iter().enumerate() {
            while word != 0 {
                let start = (index * WORD_BITS + word.trailing_zeros() as usize) * self.page;
                match ranges.last_mut() {
                    _ if start >= self.ram_len => break,
                    Some(last) if last.end == start => last.end += self.page,
                    _ => ranges.push(start..start + self.page),
                }
                word &= word - 1;
            }
        }
        ranges
    }
}

/// A bit for each page of a mapping that the host has in its memory.
pub fn resident_pages(mapping: Range<usize>, page: usize) -> io::Result<Vec<u64>> {
    let mut flags = [0; 4096];
    let (step, mut words) = (flags.len() * page, Vec::new());
    for start in mapping.clone().step_by(step) {
        let len = step.min(mapping.end - start);
        // SAFETY: the kernel only looks at the addresses, and writes a byte per page of them.
        if unsafe { libc::mincore(start as *mut _, len, flags.as_mut_ptr()) } < 0 {
            return Err(io::Error::last_os_error());
        }
        let pack = |flags: &[u8]| (flags.iter()).rfold(0, |word, it| word << 1 | u64::from(it & 1));
        words.extend(flags[..len / page].chunks(WORD_BITS).map(pack));
    }
    Ok(words)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::HugePages;
    use crate::memory::{Ram, host_page};

    #[test]
    fn both_sources_join_into_whole_pages_once() {
        let changes = Changes::new(1000, 10, true);
        changes.note_write(625..631);
        changes.note_write(999..1000);
        changes.note_write(500..500);
        assert_eq!(changes.take(vec![2, 1]), [10..20, 620..650, 990..1000]);
        assert_eq!(changes.take(Vec::new()), []);
    }

    #[test]
    fn without_tracking_a_change_is_a_resident_page_or_a_freed_one() {
        let (mut ram, page) = (Ram::allocate(1, HugePages::None).unwrap(), host_page());
        ram.bytes_mut()[3 * page..5 * page].fill(1);
        ram.discard(4 * page..6 * page + 1);
        let start = ram.host_address().addr();
        let resident = resident_pages(start..start + (1 << 20), page).unwrap();
        assert_eq!(resident[0], 1 << 3);
        let [changed] = &ram.changes.take(resident)[..] else {
            panic!("the pages are not neighbours");
        };
        assert_eq!(*changed, 3 * page..6 * page);
    }
}
