//! What each workload needs, and how much of it makes a measurement.

use std::time::Duration;

use anyhow::{Result, ensure};
use nestvm_images::PageSize;
use nestvm_protocol::values::size;
use nestvm_protocol::{
    Blocks, Io, IoReach, Length, Memory, SCRATCH_REGION_BYTES, STREAM_MESSAGE_BYTES, Span, Workload,
};

use nestvm_vmm::config::MAX_DELAY_US;

use crate::host::Host;

pub const MAX_QUEUE_DEPTH: u32 = 128;

/// The most operations of one window.
pub const MAX_OPS: u64 = 1_000_000_000;

/// Each has a window of its own, of which nestvm keeps the time.
const MAX_VMM_OPS: u64 = 1_000_000;

const WARM_UP: Duration = Duration::from_millis(20);

/// What a guest's kernel and its initramfs take of its RAM.
const GUEST_OVERHEAD_MIB: u64 = 64;

/// The window of a workload without `--ops`. The stack finds how many operations fill it.
///
/// The fewer traps the work causes itself, the more a stray tick or wake-up weighs, and the faster
/// the emulator runs it. So such work gets more time. `pages` is from [`untouched_pages`].
pub fn span(workload: Workload, io: Io, depth: usize, pages: u64) -> Span {
    use Workload::*;
    let needs = WorkloadRequirements::default().with(workload);
    let is_lent = !needs.boots && (needs.scratch_disk || needs.network || needs.folder);
    let is_direct = is_lent && io == Io::Direct && depth > 1;
    let least = Duration::from_millis(match workload {
        Syscall | Ctxsw | Messaging => 1000,
        Pagefault | Ipi => 400,
        _ if is_direct => 400,
        _ => 100,
    });
    Span {
        least,
        most: (least * 2).max(Duration::from_millis(400)),
        // Five rounds of the others make up for the difference.
        standard_error: if varies(workload) { 0.02 } else { 0.01 },
        stretch: 1,
        most_ops: match workload {
            // The rest is for the warm-up.
            Pagefault => pages * 9 / 10,
            _ if needs.boots => MAX_VMM_OPS,
            _ => MAX_OPS,
        },
    }
}

pub fn warm_up(workload: Workload, length: Length) -> Length {
    match (workload, length) {
        // A stack's first boot is the warm-up, and a command may not be repeatable.
        (Workload::Boot | Workload::Command | Workload::Mixed, _) => Length::Ops(0),
        _ if workload.is_the_vmms() => Length::Ops(1),
        // One pass over its packages.
        (Workload::Install, _) => Length::Ops(5),
        (_, Length::Ops(ops)) => Length::Ops((ops / 10).clamp(10, 1000)),
        (_, Length::Time(span)) => Length::Time(Span {
            least: WARM_UP,
            most: WARM_UP,
            stretch: 1,
            most_ops: span.most_ops / 10,
            ..span
        }),
    }
}

/// How many operations `pagefault` has new pages for.
pub fn untouched_pages(memory: Memory, page: PageSize) -> u64 {
    let spare_mib = u64::from(memory.mib).saturating_sub(GUEST_OVERHEAD_MIB);
    (spare_mib << 10) / page as u64 * 9 / 10
}

/// The reads in a round of `check soak`, which is no measurement.
pub fn soak_ops(host: Host, depth: usize) -> u64 {
    let at_depth_1 = match host {
        Host::Emulator => 2_000,
        Host::Kvm => 40_000,
    };
    (at_depth_1 >> (depth - 1)).max(5)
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
