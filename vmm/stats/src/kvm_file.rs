//! KVM's binary statistics format.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

const HEADER_LEN: usize = 24;
/// A descriptor, up to its name.
const DESCRIPTOR_LEN: usize = 16;
const TYPE_MASK: u8 = 0xf;
const CUMULATIVE: u8 = 0;
const INSTANT: u8 = 1;

/// The statistics of a VM or of one vCPU.
pub struct StatsFile {
    file: File,
    data_offset: u64,
    data_len: usize,
    /// The counters and their labels, with the words of the data that each occupies.
    counters: Vec<(String, Range<usize>)>,
}

fn number(bytes: &[u8]) -> usize {
    bytes
        .iter()
        .rev()
        .fold(0, |value, byte| value << 8 | usize::from(*byte))
}

impl StatsFile {
    pub fn new(file: File) -> io::Result<Self> {
        let mut header = [0; HEADER_LEN];
        file.read_exact_at(&mut header, 0)?;
        let [name_len, count, descriptors_at, data_at] =
            [4, 8, 16, 20].map(|at| number(&header[at..at + 4]));

        let mut descriptors = vec![0; count * (DESCRIPTOR_LEN + name_len)];
        file.read_exact_at(&mut descriptors, descriptors_at as u64)?;
        let counters: Vec<_> = descriptors
            .chunks(DESCRIPTOR_LEN + name_len)
            .filter(|descriptor| {
                // The ids that label a table of counters are an array of instant values.
                let is_array = number(&descriptor[6..8]) > 1;
                let kind = descriptor[0] & TYPE_MASK;
                kind == CUMULATIVE || (kind == INSTANT && is_array)
            })
            .map(|descriptor| {
                let (words, first) = (number(&descriptor[6..8]), number(&descriptor[8..12]) / 8);
                let name = String::from_utf8_lossy(&descriptor[DESCRIPTOR_LEN..]);
                (name.trim_end_matches('\0').to_owned(), first..first + words)
            })
            .collect();
        Ok(Self {
            file,
            data_offset: data_at as u64,
            data_len: 8 * counters
                .iter()
                .map(|(_, words)| words.end)
                .max()
                .unwrap_or(0),
            counters,
        })
    }

    /// Every counter and table of labels by name, from a single read.
    pub fn read(&self) -> io::Result<Vec<(&str, Vec<u64>)>> {
        let mut data = vec![0; self.data_len];
        self.file.read_exact_at(&mut data, self.data_offset)?;
        let (words, _) = data.as_chunks();
        let values =
            |range: &Range<usize>| words[range.clone()].iter().copied().map(u64::from_le_bytes);
        let counters = self.counters.iter();
        Ok(counters
            .map(|(name, range)| (name.as_str(), values(range).collect()))
            .collect())
    }
}
