//! Keeps a disk busy, and watches it and the processor's counter.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

const BLOCKS: u64 = 8;
const BLOCK_LEN: usize = 4096;

#[repr(align(4096))]
struct Block([u8; BLOCK_LEN]);

/// Generation 0 is a new disk.
fn contents(generation: u64, block: u64) -> Vec<u8> {
    let stamp = generation * (2 * block + 0x0101_0101);
    stamp.to_le_bytes().repeat(BLOCK_LEN / 8)
}

/// The counter and its frequency. Linux's clocks would hide a step back.
#[cfg(target_arch = "aarch64")]
fn counter() -> Result<(u64, u64)> {
    let (ticks, frequency);
    // SAFETY: Linux lets user space read both registers.
    unsafe {
        std::arch::asm!("isb", "mrs {}, cntvct_el0", "mrs {}, cntfrq_el0", out(reg) ticks, out(reg) frequency);
    }
    Ok((ticks, frequency))
}

#[cfg(not(target_arch = "aarch64"))]
fn counter() -> Result<(u64, u64)> {
    anyhow::bail!("only arm64 has this counter")
}

/// The clock may jump by up to `longest_step` seconds, as it does in a pause.
pub fn run(device: &str, name: &str, longest_step: u64) -> Result<()> {
    let mut options = File::options();
    let options = options.read(true).write(true).custom_flags(libc::O_DIRECT);
    let disk = options.open(device)?;
    let mut buffer = Block([0; BLOCK_LEN]);
    let (mut before, frequency) = counter()?;
    for generation in 1.. {
        for block in 0..BLOCKS {
            let offset = block * BLOCK_LEN as u64;
            disk.read_exact_at(&mut buffer.0, offset)?;
            let is_intact = buffer.0[..] == contents(generation - 1, block);
            ensure!(is_intact, "{name}: block {block} changed");
            buffer.0.copy_from_slice(&contents(generation, block));
            disk.write_all_at(&buffer.0, offset)?;

            let now = counter()?.0;
            let allowed = before..before + longest_step * frequency;
            ensure!(
                allowed.contains(&now),
                "{name}: the counter went from {before} to {now}"
            );
            before = now;
        }
        println!("{name} io {generation}");
        thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}
