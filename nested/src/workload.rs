//! What each workload needs, and how much of it makes a measurement.

use anyhow::{Result, ensure};
use nestvm_protocol::values::size;
use nestvm_protocol::{Blocks, Io, IoReach, SCRATCH_REGION_BYTES, STREAM_MESSAGE_BYTES, Workload};

use nestvm_vmm::config::MAX_DELAY_US;

use crate::host::Host;

pub const MAX_QUEUE_DEPTH: u32 = 128;

/// Operations that span dozens of timer ticks, and take the emulator seconds.
pub fn default_ops(workload: Workload, host: Host, depth: usize) -> u64 {
    use Workload::*;
    // At depth 1 on the emulator; the divisor for each further level; the factor for hardware.
    let (at_depth_1, divisor, on_hardware) = match workload {
        Mmio | BlkRead | FsRead | FsStat => (5_000, 5, 20),
        BlkWrite | Vsock | Ipi => (2_500, 5, 20),
        BlkSeq | NetRr | NetStream | VsockStream => (1_250, 5, 20),
        Timer => (400, 2, 5),
        // Whole passes over its five packages.
        Install => (20, 2, 4),
        // Only timer ticks make these dearer at depth.
        Syscall => (1_000_000, 1, 10),
        Ctxsw | Messaging => (30_000, 1, 10),
        Pagefault => (32_768, 1, 2),
        Boot => (4, 2, 1),
        Restore | RestoreUffd | SnapshotDiff => (8, 2, 4),
        Command => (1, 1, 1),
        Mixed => (2_000, 2, 20),
    };
    let ops: u64 = match host {
        Host::Emulator => at_depth_1,
        Host::Kvm => at_depth_1 * on_hardware,
    };
    let fewest = at_depth_1.min(if workload.is_the_vmms() { 1 } else { 5 });
    (1..depth).fold(ops, |ops, _| ops / divisor).max(fewest)
}

pub fn warm_up_ops(workload: Workload, ops: u64) -> u64 {
    match workload {
        // A stack's first boot is the warm-up, and a command may not be repeatable.
        Workload::Command | Workload::Mixed => 0,
        _ if workload.is_the_vmms() => 0,
        // One pass over its packages.
        Workload::Install => 5,
        _ => (ops / 10).clamp(10, 1000),
    }
}

/// Whether threads race in the last hypervisor, so that even in virtual time windows differ.
pub fn varies(workload: Workload) -> bool {
    use Workload::*;
    matches!(workload, NetRr | NetStream | VsockStream)
}

pub fn is_block(workload: Workload) -> bool {
    use Workload::*;
    matches!(workload, BlkRead | BlkWrite | BlkSeq)
}

/// The requests of a workload, given what the user chose. Others than block ones ignore them.
pub fn blocks(workload: Workload, bytes: Option<u32>, queue_depth: Option<u32>) -> Result<Blocks> {
    let usual_bytes = match workload {
        Workload::BlkSeq => 512 << 10,
        _ => 4 << 10,
    };
    let blocks = Blocks {
        bytes: bytes.unwrap_or(usual_bytes),
        queue_depth: queue_depth.unwrap_or(1),
    };
    ensure!(
        blocks.bytes.saturating_mul(blocks.queue_depth) <= SCRATCH_REGION_BYTES,
        "{} blocks of {} bytes are more than the {} MiB that they work on; lower --queue-depth or \
         --block-size",
        blocks.queue_depth,
        blocks.bytes,
        SCRATCH_REGION_BYTES >> 20
    );
    Ok(blocks)
}

/// Reads `--block-size`.
pub fn block_size(text: &str) -> Result<u32, &'static str> {
    size(text, &[("", 1), ("b", 1), ("k", 1 << 10), ("m", 1 << 20)])
        .filter(|bytes| (512..=SCRATCH_REGION_BYTES).contains(bytes) && bytes % 512 == 0)
        .ok_or("use a multiple of 512 bytes up to 8M, such as 4096, 64k or 1M")
}

/// Reads `--disk-delay`, as microseconds.
pub fn disk_delay(text: &str) -> Result<u32, &'static str> {
    size(
        text,
        &[("us", 1), ("µs", 1), ("ms", 1000), ("s", 1_000_000)],
    )
    .filter(|delay| (1..=MAX_DELAY_US).contains(delay))
    .ok_or("use a whole time with its unit, up to 1s, such as 100us or 2ms")
}

pub fn uses_disks(workload: Workload) -> bool {
    WorkloadRequirements::default().with(workload).scratch_disk
}

pub fn uses_folder(workload: Workload) -> bool {
    WorkloadRequirements::default().with(workload).folder
}

/// The payload of one operation, where throughput is of interest.
pub fn bytes_per_op(workload: Workload, blocks: Blocks) -> Option<u32> {
    match workload {
        Workload::NetStream | Workload::VsockStream => Some(STREAM_MESSAGE_BYTES),
        Workload::FsRead => Some(4 << 10),
        _ => is_block(workload).then_some(blocks.bytes),
    }
}

/// What a stack must have for its workloads.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct WorkloadRequirements {
    pub reach: IoReach,
    pub disk_delay_us: Option<u32>,
    pub scratch_disk: bool,
    pub blank_disk: bool,
    pub folder: bool,
    pub network: bool,
    pub vsock_server: bool,
    pub packages: bool,
    pub boots: bool,
    pub watch_memory: bool,
    pub profiles: bool,
}

impl WorkloadRequirements {
    /// For work that is to exercise this path.
    pub fn using(io: Io) -> Self {
        let reach = match io {
            Io::Relay => IoReach::Above,
            Io::Direct => IoReach::Host,
        };
        Self {
            reach,
            ..Default::default()
        }
    }

    pub fn with(mut self, workload: Workload) -> Self {
        use Workload::*;
        match workload {
            BlkRead | BlkWrite | BlkSeq => self.scratch_disk = true,
            FsRead | FsStat => self.folder = true,
            NetRr | NetStream => self.network = true,
            Vsock | VsockStream => self.vsock_server = true,
            // The blank disk is known as the second.
            Install | Command => (self.scratch_disk, self.blank_disk) = (true, true),
            Boot | Restore | RestoreUffd | SnapshotDiff => {
                (self.scratch_disk, self.boots) = (true, true)
            }
            Mixed => {
                self = self.with(Install).with(NetStream).with(VsockStream);
                self.watch_memory = true;
            }
            Mmio | Syscall | Ctxsw | Messaging | Ipi | Timer | Pagefault => {}
        }
        self.packages |= workload == Install;
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delay_needs_its_unit() {
        for text in ["2000us", "2000 µs", "2ms"] {
            assert_eq!(disk_delay(text), Ok(2000), "{text}");
        }
        for text in ["100", "0us", "2s", "0.1ms"] {
            assert!(disk_delay(text).is_err(), "{text}");
        }
    }

    #[test]
    fn block_sizes_read_as_fio_users_write_them() {
        for text in ["65536", "64k", "64K", "64 KiB"] {
            assert_eq!(block_size(text), Ok(65536), "{text}");
        }
        for text in ["", "k", "100", "4.5k", "16M", "4096M", "1g", "-512"] {
            assert!(block_size(text).is_err(), "{text}");
        }
    }
}
