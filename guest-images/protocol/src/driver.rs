//! The kinds of work that the agent can do. A workload is a driver with its settings.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Driver {
    RegisterWrite,
    Block(Access),
    RequestResponse(Peer),
    Stream(Peer),
    Install,
    SystemCall,
    /// Two processes pass a counter back and forth.
    PingPong(Placement),
    Messaging,
    ForkAndExec,
    Sleep,
    FirstTouch,
    FolderRead,
    FolderStat,
    /// The job's command.
    Command,
    /// A client and perhaps a server, as the plan has them.
    Application,
    /// Several of the others at once.
    Mixed,
    /// The last hypervisor does the work, with a guest that it starts for the purpose.
    Guest(GuestOperation),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Access {
    RandomRead,
    SequentialRead,
    /// With a flush after each batch.
    RandomWrite,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Peer {
    Tcp,
    Vsock,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Placement {
    OneCpu,
    TwoCpus,
    /// The first works before each round, for so long that the second's processor goes to sleep.
    SleepingCpu,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum GuestOperation {
    Boot,
    Restore(MemoryBackend),
    SaveDiff,
    /// A guest's whole life.
    Sandbox,
    /// A running guest goes over its memory after this has happened to it.
    Reread(Disturbance),
    /// A clone writes to its memory, while every hypervisor takes and moves pages.
    Churn,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Disturbance {
    /// The last hypervisor takes memory from it.
    Balloon,
    /// L0 takes memory from L1.
    Reclaim,
    /// The last hypervisor reads and clears its dirty log.
    ClearLog,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum MemoryBackend {
    File,
    Uffd,
}
