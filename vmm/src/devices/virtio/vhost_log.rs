//! The pages that the host's kernel writes for a device, which KVM's own log misses.

use vm_memory::GuestAddress;

use super::memory::DeviceMemory;

/// vhost's unit, whatever the host's pages are.
const PAGE: usize = 4096;
const BYTES_PER_WORD: u64 = PAGE as u64 * u64::BITS as u64;

/// A bit for each page that the driver can address.
pub struct WriteLog {
    memory: DeviceMemory,
    first_word: u64,
    words: Vec<u64>,
}

impl WriteLog {
    pub fn new(memory: &DeviceMemory) -> Option<Self> {
        let map = memory.map();
        let first_word = map.extents().first()?.region.base / BYTES_PER_WORD;
        let end = map.extents().last()?.region.end().div_ceil(BYTES_PER_WORD);
        Some(Self {
            memory: memory.clone(),
            first_word,
            words: vec![0; (end - first_word).try_into().ok()?],
        })
    }

    /// Where the bit for address 0 would be. The kernel sets none outside the driver's memory.
    pub fn origin(&mut self) -> Option<u64> {
        let skipped = self.first_word * size_of::<u64>() as u64;
        (self.words.as_mut_ptr().expose_provenance() as u64).checked_sub(skipped)
    }

    /// Passes the writes on to the next snapshot. The kernel must have stopped.
    pub fn harvest(self) {
        for (index, mut word) in (self.first_word..).zip(self.words) {
            while word != 0 {
                let page = u64::from(word.trailing_zeros()) * PAGE as u64;
                // The kernel writes only where this translation lets it.
                let _ =
                    (self.memory).slice_to_write(GuestAddress(index * BYTES_PER_WORD + page), PAGE);
                word &= word - 1;
            }
        }
    }
}
