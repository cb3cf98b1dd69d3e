//! The table of workloads.

use std::sync::LazyLock;

use nestvm_protocol::{
    Access, Disturbance, Driver, GuestOperation, MemoryBackend, Peer, Placement,
    STREAM_MESSAGE_BYTES,
};

use crate::options::Application;
use Need::*;

/// One row of [`WORKLOADS`].
#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    /// As `--workload` takes it.
    pub name: &'static str,
    /// What one operation is.
    pub(crate) about: &'static str,
    pub(crate) driver: Driver,
    pub(crate) needs: &'static [Need],
    pub(crate) payload: Payload,
    /// The shortest window without `--ops`. The fewer traps the work causes itself, the more a stray
    /// tick weighs, and the faster the emulator runs it. So such work gets more time.
    pub(crate) window_ms: u64,
    /// `None` warms up in proportion to the window.
    pub(crate) warm_up_ops: Option<u64>,
    /// Threads race in the last hypervisor, so that even in virtual time windows differ.
    pub(crate) varies: bool,
    pub(crate) application: Option<&'static Application>,
}

/// What a stack must have for a workload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    ScratchDisk,
    BlankDisk,
    /// Debian packages, and a program that formats a disk.
    Packages,
    Folder,
    TcpServer,
    VsockServer,
    /// With no server of nestvm's on it.
    Network,
    TwoVcpus,
    /// Unless the user has chosen how many.
    TwoVcpusByDefault,
    /// A page of RAM for each operation that nothing has touched.
    UntouchedPages,
    /// It may leave anything behind, so the stack can measure nothing after it.
    OwnStack,
    /// The last hypervisor does the work, with a guest that it starts again and again.
    GuestToTime,
    /// The last VMM has Firecracker's.
    Api,
    /// The kernels have what a fleet's would: VMGenID and userfaultfd.
    Snapshots,
    /// Every guest has one.
    Balloons,
    /// Where the user has left it open, the deepest level is like a small guest of Firecracker's.
    SandboxByDefault,
    /// Such a guest gets more RAM, of which it uses a third.
    WorkingSet,
    /// Every hypervisor has room for a file as large as the deepest level's RAM.
    RoomForSnapshot,
    /// Each level reports its kernel's warnings and its VMM's size.
    HealthReports,
}

impl Need {
    /// Whether a stack that has it is unfair to workloads that do not ask for it.
    pub fn changes_the_stack(self) -> bool {
        !matches!(
            self,
            ScratchDisk | BlankDisk | Packages | TcpServer | VsockServer
        )
    }
}

/// What one operation moves, where throughput is of interest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Payload {
    None,
    Bytes(u32),
    /// One request to the scratch disk, of this size unless `--block-size` gives another.
    Block {
        bytes: u32,
        /// In the words of a report.
        request: &'static str,
        is_write: bool,
    },
}

const fn row(name: &'static str, about: &'static str, driver: Driver) -> Workload {
    Workload {
        name,
        about,
        driver,
        needs: &[],
        payload: Payload::None,
        window_ms: 100,
        warm_up_ops: None,
        varies: false,
        application: None,
    }
}

/// Every workload that `--workload` has a name for.
pub static WORKLOADS: LazyLock<Vec<Workload>> = LazyLock::new(|| {
    let shipped = APPLICATIONS.iter().map(|(name, text)| {
        Workload::of_application(name, Application::parse(text).expect("the tests read it"))
    });
    BUILT_IN.iter().cloned().chain(shipped).collect()
});

const APPLICATIONS: &[(&str, &str)] = &[
    ("redis", include_str!("../../applications/redis.toml")),
    ("nginx", include_str!("../../applications/nginx.toml")),
    ("postgres", include_str!("../../applications/postgres.toml")),
    ("build", include_str!("../../applications/build.toml")),
    (
        "debootstrap",
        include_str!("../../applications/debootstrap.toml"),
    ),
];

static BUILT_IN: &[Workload] = &[
    row(
        "mmio",
        "One device register write, handled by the last VMM",
        Driver::RegisterWrite,
    ),
    Workload {
        needs: &[ScratchDisk],
        payload: Payload::Block {
            bytes: 4 << 10,
            request: "random O_DIRECT read",
            is_write: false,
        },
        ..row(
            "blk-read",
            "One random 4 KiB O_DIRECT read",
            Driver::Block(Access::RandomRead),
        )
    },
    Workload {
        needs: &[ScratchDisk],
        payload: Payload::Block {
            bytes: 4 << 10,
            request: "random O_DIRECT write",
            is_write: true,
        },
        ..row(
            "blk-write",
            "One random 4 KiB O_DIRECT write, and a flush",
            Driver::Block(Access::RandomWrite),
        )
    },
    Workload {
        needs: &[ScratchDisk],
        payload: Payload::Block {
            bytes: 512 << 10,
            request: "sequential O_DIRECT read",
            is_write: false,
        },
        ..row(
            "blk-seq",
            "One sequential 512 KiB O_DIRECT read",
            Driver::Block(Access::SequentialRead),
        )
    },
    Workload {
        needs: &[TcpServer],
        varies: true,
        ..row(
            "net-rr",
            "One byte to a server over TCP, and one back",
            Driver::RequestResponse(Peer::Tcp),
        )
    },
    Workload {
        needs: &[TcpServer],
        payload: Payload::Bytes(STREAM_MESSAGE_BYTES),
        varies: true,
        ..row(
            "net-stream",
            "64 KiB to a server over TCP",
            Driver::Stream(Peer::Tcp),
        )
    },
    Workload {
        needs: &[VsockServer],
        ..row(
            "vsock",
            "One byte to the level above over vsock, and one back",
            Driver::RequestResponse(Peer::Vsock),
        )
    },
    Workload {
        needs: &[VsockServer],
        payload: Payload::Bytes(STREAM_MESSAGE_BYTES),
        varies: true,
        ..row(
            "vsock-stream",
            "64 KiB to the level above over vsock",
            Driver::Stream(Peer::Vsock),
        )
    },
    Workload {
        needs: &[ScratchDisk, BlankDisk, Packages],
        // One pass over its packages.
        warm_up_ops: Some(5),
        ..row(
            "install",
            "One Debian package unpacked onto ext4, with syncs",
            Driver::Install,
        )
    },
    Workload {
        window_ms: 1000,
        ..row("syscall", "One getppid", Driver::SystemCall)
    },
    Workload {
        window_ms: 1000,
        ..row(
            "ctxsw",
            "One round trip between two processes on one CPU",
            Driver::PingPong(Placement::OneCpu),
        )
    },
    Workload {
        window_ms: 1000,
        ..row(
            "messaging",
            "One message among 20 senders and 20 receivers",
            Driver::Messaging,
        )
    },
    Workload {
        needs: &[TwoVcpus],
        window_ms: 400,
        ..row(
            "ipi",
            "One round trip between two processes on two CPUs",
            Driver::PingPong(Placement::TwoCpus),
        )
    },
    Workload {
        needs: &[TwoVcpus],
        ..row(
            "ipi-sleep",
            "2 ms of work, and then one round trip to a process on a CPU that slept meanwhile",
            Driver::PingPong(Placement::SleepingCpu),
        )
    },
    Workload {
        needs: &[TwoVcpusByDefault],
        window_ms: 400,
        ..row(
            "fork",
            "One fork and exec of a small program, until it has ended",
            Driver::ForkAndExec,
        )
    },
    row(
        "timer",
        "One sleep of 1 ms, which the time includes",
        Driver::Sleep,
    ),
    Workload {
        needs: &[UntouchedPages, OwnStack],
        window_ms: 400,
        ..row(
            "pagefault",
            "The first touch of one page",
            Driver::FirstTouch,
        )
    },
    Workload {
        needs: &[GuestToTime, ScratchDisk],
        // A stack's first boot is the warm-up.
        warm_up_ops: Some(0),
        ..row(
            "boot",
            "From the VMM's start to the guest's init",
            Driver::Guest(GuestOperation::Boot),
        )
    },
    Workload {
        needs: &[GuestToTime, ScratchDisk, Api, Snapshots, RoomForSnapshot],
        warm_up_ops: Some(1),
        ..row(
            "restore",
            "From the VMM's start to the first answer of a guest that is restored from a file",
            Driver::Guest(GuestOperation::Restore(MemoryBackend::File)),
        )
    },
    Workload {
        needs: &[GuestToTime, ScratchDisk, Api, Snapshots, RoomForSnapshot],
        warm_up_ops: Some(1),
        ..row(
            "restore-uffd",
            "From the VMM's start to the first answer of a guest that is restored through userfaultfd",
            Driver::Guest(GuestOperation::Restore(MemoryBackend::Uffd)),
        )
    },
    Workload {
        needs: &[GuestToTime, ScratchDisk, Api, Snapshots],
        warm_up_ops: Some(1),
        ..row(
            "snapshot-diff",
            "One diff snapshot of a guest that has written 10 MiB",
            Driver::Guest(GuestOperation::SaveDiff),
        )
    },
    Workload {
        needs: &[GuestToTime, SandboxByDefault],
        warm_up_ops: Some(0),
        ..row(
            "sandbox",
            "A small guest boots, touches 16 MiB, wakes 50 times to write 4 MiB, and powers off",
            Driver::Guest(GuestOperation::Sandbox),
        )
    },
    Workload {
        needs: &[GuestToTime, SandboxByDefault, WorkingSet, Api, Balloons],
        warm_up_ops: Some(2),
        ..row(
            "balloon",
            "The last hypervisor takes 1 MiB from its guest, which then rereads a third of its RAM",
            Driver::Guest(GuestOperation::Reread(Disturbance::Balloon)),
        )
    },
    Workload {
        needs: &[GuestToTime, SandboxByDefault, WorkingSet, Api, Balloons],
        warm_up_ops: Some(2),
        ..row(
            "reclaim",
            "L0 takes 1 MiB from L1, and the deepest guest then rereads a third of its RAM",
            Driver::Guest(GuestOperation::Reread(Disturbance::Reclaim)),
        )
    },
    Workload {
        needs: &[
            GuestToTime,
            SandboxByDefault,
            WorkingSet,
            Api,
            RoomForSnapshot,
        ],
        warm_up_ops: Some(2),
        ..row(
            "dirty",
            "A diff snapshot, after which the guest rereads a third of its RAM and writes 1% of that",
            Driver::Guest(GuestOperation::Reread(Disturbance::ClearLog)),
        )
    },
    Workload {
        needs: &[Folder],
        payload: Payload::Bytes(4 << 10),
        ..row(
            "fs-read",
            "One random 4 KiB O_DIRECT read from a shared folder",
            Driver::FolderRead,
        )
    },
    Workload {
        needs: &[Folder],
        ..row(
            "fs-stat",
            "One uncached stat of a file in a shared folder",
            Driver::FolderStat,
        )
    },
];

/// What `--workload all` stands for. Programs rely on it, so a new workload is not added here.
pub const ALL: [&str; 16] = [
    "mmio",
    "blk-read",
    "blk-write",
    "blk-seq",
    "net-rr",
    "net-stream",
    "vsock",
    "vsock-stream",
    "install",
    "syscall",
    "ctxsw",
    "messaging",
    "ipi",
    "timer",
    "pagefault",
    "boot",
];

/// The program after `--`.
pub static COMMAND: Workload = Workload {
    needs: &[ScratchDisk, BlankDisk, OwnStack],
    // It may not be repeatable.
    warm_up_ops: Some(0),
    ..row(
        "command",
        "One run of the command, divided by --ops",
        Driver::Command,
    )
};

/// Whatever a named stack does, for `--attach`.
pub static ATTACHED: Workload = row(
    "attached",
    "All that the stack did while the command ran on this machine, divided by --ops",
    Driver::Command,
);

/// The work of `check soak`.
pub static MIXED: Workload = Workload {
    needs: &[
        ScratchDisk,
        BlankDisk,
        Packages,
        TcpServer,
        VsockServer,
        HealthReports,
    ],
    warm_up_ops: Some(0),
    ..row("mixed", "Several I/O workloads at once", Driver::Mixed)
};

/// The work of `check soak --work memory`.
pub static CHURN: Workload = Workload {
    needs: &[
        GuestToTime,
        SandboxByDefault,
        WorkingSet,
        Api,
        Balloons,
        RoomForSnapshot,
        HealthReports,
    ],
    warm_up_ops: Some(0),
    ..row(
        "churn",
        "A clone writes to its memory, among balloons and compaction",
        Driver::Guest(GuestOperation::Churn),
    )
};

impl Workload {
    /// What it is made of lasts as long as the process, like every other row.
    pub(crate) fn of_application(name: &str, application: Application) -> Self {
        let application: &'static _ = Box::leak(Box::new(application));
        let mut needs = vec![if application.is_once() {
            OwnStack
        } else {
            TwoVcpusByDefault
        }];
        needs.extend(application.server.as_ref().map(|_| Network));
        needs.extend(application.disk_mib.map(|_| BlankDisk));
        Self {
            needs: needs.leak(),
            application: Some(application),
            ..row(
                name.to_owned().leak(),
                &application.operation,
                Driver::Application,
            )
        }
    }

    pub(crate) fn uses_disks(&self) -> bool {
        self.needs(ScratchDisk) || self.needs(BlankDisk)
    }

    /// By the name that results record.
    pub(crate) fn named(name: &str) -> Option<&'static Self> {
        let mut all = WORKLOADS
            .iter()
            .chain([&COMMAND, &ATTACHED, &MIXED, &CHURN]);
        all.find(|workload| workload.name == name)
    }

    pub(crate) fn needs(&self, need: Need) -> bool {
        self.needs.contains(&need)
    }

    pub(crate) fn is_block(&self) -> bool {
        matches!(self.payload, Payload::Block { .. })
    }

    /// Whether one measurement of it takes many minutes.
    pub fn is_long(&self) -> bool {
        self.application.is_some_and(Application::is_once)
    }

    /// Whether it does I/O that `--reach host` and `--io direct` can take to the host.
    pub fn can_reach_host(&self) -> bool {
        let has_io = [ScratchDisk, BlankDisk, TcpServer, Network, Folder]
            .iter()
            .any(|it| self.needs(*it));
        has_io && !self.needs(GuestToTime)
    }
}
