//! Merges diff snapshots, as a fleet's own tools would, and compares the outcome.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};
use nix::unistd::{Whence, lseek};

pub fn merge(diff: &str, base: &str) -> Result<()> {
    let (diff, base) = (File::open(diff)?, File::options().write(true).open(base)?);
    let mut end = 0;
    while let Ok(start) = lseek(&diff, end, Whence::SeekData) {
        end = lseek(&diff, start, Whence::SeekHole)?;
        let mut data = vec![0; (end - start).try_into()?];
        diff.read_exact_at(&mut data, start.try_into()?)?;
        base.write_all_at(&data, start.try_into()?)?;
    }
    Ok(())
}

pub fn compare(first: &str, second: &str) -> Result<()> {
    const PAGE: usize = 4096;
    let (first, second) = (std::fs::read(first)?, std::fs::read(second)?);
    ensure!(first.len() == second.len(), "their lengths differ");
    let pages = (0..)
        .step_by(PAGE)
        .zip(first.chunks(PAGE).zip(second.chunks(PAGE)));
    let differing = Vec::from_iter(
        pages
            .filter(|(_, (a, b))| a != b)
            .map(|(at, _): (usize, _)| at),
    );
    ensure!(differing.is_empty(), "they differ at {differing:#x?}");
    Ok(())
}
