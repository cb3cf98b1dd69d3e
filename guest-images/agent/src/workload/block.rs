//! Block workloads, and the scratch disk that they run on.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::Operation;

const DEVICE: &str = "/dev/vda";
const BLOCK_BYTES: usize = 4096;
const BLOCK_WORDS: u64 = 512;
const DISK_BLOCKS: u64 = 2048;

/// Every word of the disk differs, so a misplaced or stale one shows.
fn word_at(index: u64) -> u64 {
    (index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// Writes the disk image, at the level above the one that reads it.
pub fn create_scratch_disk(path: &Path) -> io::Result<()> {
    let image: Vec<u64> = (0..DISK_BLOCKS * BLOCK_WORDS).map(word_at).collect();
    File::create(path)?.write_all(bytemuck::cast_slice(&image))
}

#[repr(align(4096))]
struct Block([u8; BLOCK_BYTES]);

pub struct RandomRead {
    disk: File,
    buffer: Box<Block>,
    random: fastrand::Rng,
}

impl RandomRead {
    pub fn open() -> Result<Self> {
        let disk = File::options()
            .read(true)
            .custom_flags(libc::O_DIRECT)
            .open(DEVICE)
            .with_context(|| format!("cannot open {DEVICE}"))?;
        Ok(Self::on(disk))
    }

    /// The disk, and a buffer that suits it.
    pub fn raw_parts(&mut self) -> (&File, &mut [u8]) {
        (&self.disk, &mut self.buffer.0)
    }

    fn on(disk: File) -> Self {
        Self {
            disk,
            buffer: Box::new(Block([0; BLOCK_BYTES])),
            random: fastrand::Rng::with_seed(1),
        }
    }
}

impl Operation for RandomRead {
    fn operate(&mut self) -> Result<()> {
        let block = self.random.u64(..DISK_BLOCKS);
        self.disk
            .read_exact_at(&mut self.buffer.0, block * BLOCK_BYTES as u64)
            .context("cannot read the scratch disk")?;
        let words: &[u64] = bytemuck::cast_slice(&self.buffer.0);
        // The early exit also keeps the compiler from using vector registers here.
        let intact = (block * BLOCK_WORDS..)
            .zip(words)
            .all(|(index, word)| *word == word_at(index));
        ensure!(
            intact,
            "block {block} of the scratch disk came back changed"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_changed_bit_is_noticed() {
        let image = tempfile::NamedTempFile::new().unwrap();
        create_scratch_disk(image.path()).unwrap();
        let read_widely = || {
            let mut reader = RandomRead::on(image.reopen().unwrap());
            (0..2000).try_for_each(|_| reader.operate())
        };
        read_widely().unwrap();

        let block = fastrand::Rng::with_seed(1).u64(..DISK_BLOCKS);
        let last_word = (block + 1) * BLOCK_WORDS - 1;
        let damaged = (word_at(last_word) ^ 1).to_ne_bytes();
        image
            .as_file()
            .write_all_at(&damaged, last_word * 8)
            .unwrap();
        let error = read_widely().unwrap_err().to_string();
        assert!(error.contains(&format!("block {block} ")), "{error}");
    }
}
