//! The terms of the HTML page, for a reader who has never met nestvm.

pub type Terms = &'static [(&'static str, &'static str)];

pub const INTRODUCTION: &str = "A guest can itself be a hypervisor, with guests of its own. It then \
    lacks the privilege that it believes it has, so the level above must step in for it again and \
    again. These figures show what one operation costs when it runs at each depth. Less is better, \
    except for MB/s.";

pub const CHAPTERS: [(&str, Terms); 4] = [
    ("The stack", STACK),
    ("The rows", ROWS),
    ("The columns", COLUMNS),
    ("Exception classes and registers", CLASSES),
];

#[rustfmt::skip]
const STACK: Terms = &[
    ("L0, L1, …", "The levels. L0 is the host, L1 its guest, L2 the guest of L1, and so on. Each but the deepest is a hypervisor: Linux's KVM on arm64."),
    ("depth", "The level that does the work. The last hypervisor is the level just above it."),
    ("trap", "The processor leaves a guest and enters its hypervisor, for an interrupt or for something that the guest may not do itself."),
    ("world switch", "KVM's innermost code, which enters and leaves a guest. It handles some traps on the spot."),
    ("VMM", "The program in a hypervisor that provides a guest's devices, such as nestvm's own or QEMU."),
    ("huge pages, small pages", "How the last hypervisor maps its guest's RAM: 2 MiB at a time, or 4 KiB as sandboxes do."),
    ("vCPU", "A processor of a guest."),
    ("virtio-pci, virtio-mmio", "The two ways to attach a guest's disks and network."),
    ("vsock", "Sockets between a guest and its hypervisor, with no network between them."),
    ("FP, SVE", "The floating-point and the scalable vector registers. “SVE 256” gives the vectors' length in bits, and --fp names the registers that the work touches between operations."),
    ("O_DIRECT", "A request that bypasses the guest's own cache, and so always reaches its disk."),
    ("timer tick", "The interrupt that each level takes 100 times a second. Ticks stay in the figures, which is why counts are not whole numbers."),
];

#[rustfmt::skip]
const ROWS: Terms = &[
    ("variant", "The optimisations that the hypervisors have on. The words after it say how else that row differs from the others. A level's setting with no L0 or L1 before it is the deepest level's."),
    ("off", "As Linux up to 7.1: the FP and SVE registers are saved at each entry to and exit from a nested guest."),
    ("fp", "As Linux 7.2 and later, which skip that work."),
    ("tuned", "fp, and every optimisation of nestvm's. A + or - adds or removes one by name, and a / separates the variants of L0, L1 and so on."),
    ("--io relay, --io direct", "How a disk or a network of the host's reaches the work: each level passes every request on, or the host serves the deepest level itself. At depth 1 they are the same."),
];

#[rustfmt::skip]
const COLUMNS: Terms = &[
    ("µs", "Time per operation. Virtual microseconds count an emulator's instructions, one nanosecond each. They compare rows, and predict no real machine."),
    ("vs L1", "The time as a multiple of the same work's at depth 1, with the same variant, VMM, processor and settings. This is what nesting costs: 1.45x takes 45% longer than in an ordinary guest."),
    ("range, range of L0 traps", "The lowest and the highest round, where they differ. A bar ends at the mean, and its black line spans the range."),
    ("p50, p99, max", "The time that half of the single operations, 99 in 100, and all of them stayed within."),
    ("MB/s", "Millions of bytes of payload per second of that clock."),
    ("L0 traps, L1 traps, …", "How many traps that hypervisor took per operation."),
    ("amplification", "How many traps a hypervisor takes for each one that the next hypervisor down handles: L0's for each of L1's, then L1's for each of L2's. ×20 means that one trap to L1 costs L0 twenty. This is why nesting costs time, and depth 1 has none."),
    ("L0 FP+SVE", "Those of L0's traps that only restore the FP or SVE registers."),
    ("slowest guest", "With several guests, the time per operation of the one that took longest. The other times are means, as a guest sees them, and counts are per operation of any guest."),
    ("resident MiB", "The memory that each guest's VMM held when the work ended, the guest's RAM included."),
    ("L0 flushes", "How often L0 invalidated a guest's TLB entries. That takes microseconds on a large machine, and almost no virtual time."),
    ("dropped pages, recycled", "L0 keeps a shadow page table for each nested guest. These are the pages that it removed from those tables, and the tables that it took from one guest for another."),
    ("Δ, change", "The change from the first row of the same depth, in percent and in σ. It counts as faster or slower if a t-test rules out chance at 99%."),
    ("rounds", "How often the measurement was repeated. Its figures are then means."),
    ("σ", "The standard deviation of the rounds' times."),
    ("99% interval", "The range that holds the true mean time, with 99% confidence. It is “too wide” if it reaches zero."),
    ("?", "Unknown: a count is partial, no run at depth 1 matches, or there is nothing to divide by."),
];

#[rustfmt::skip]
const CLASSES: Terms = &[
    ("classes", "Why the traps happened, by the kernel's names. A workload's charts of classes and registers share one scale, and have only the most frequent entries."),
    ("SYS64", "An access to a system register, or a system instruction. The charts of registers divide these by Arm's names."),
    ("ERET", "A guest hypervisor entered its own guest."),
    ("DABT_LOW, IABT_LOW", "A guest touched a device's register, or memory that was not mapped yet."),
    ("FP_ASIMD, SVE", "A guest used the FP or SVE registers while they held another's values."),
    ("IRQ", "An interrupt arrived."),
    ("WFx", "A guest had nothing to do, and waited."),
    ("HVC64, SMC64", "A guest called its hypervisor or its firmware."),
];
