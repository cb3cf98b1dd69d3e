//! Requests, which travel towards the deepest level, and events, which travel back.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::check::CheckEvent;
use crate::sessions::Frame;
use crate::{End, Job, Measurement, Plan, Rendezvous, Shutdown, Switches, TrapCounters};

/// The most input that is sent before the command has taken it. Any more would wait in the link,
/// and hold up the requests behind it.
pub const INPUT_WINDOW_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Always first. Each agent gets its own.
    Start(Box<Plan>),
    /// Followed by an archive, in chunks.
    CopyIn(CopyTarget),
    /// In a session. Answered by an archive, in chunks.
    CopyOut(PathBuf),
    /// In a session with a hypervisor, any number of times. Answered by `Event::Counters`.
    Count,
    /// Followed by the command's standard input, in chunks, within [`INPUT_WINDOW_BYTES`].
    Run(Run),
    Chunk(Chunk),
    Resize(WindowSize),
    /// For the command and its process group. After SIGKILL, nothing waits for their output.
    Signal(i32),
    /// Answered by one `Event::Measured` per window of each job.
    Measure(Vec<Job>),
    /// Every hypervisor has acted on an `Event::Rendezvous`, or a `CheckEvent::Ready`.
    Resume,
    /// There will be sessions instead of a `Run`. Answered by `Event::Ready`.
    StayUp,
    /// Ends the programs of a stack that has stayed up. Answered by `Event::Finished`.
    GoDown,
    /// The time on the host, for every level whose clock is further behind than the tolerance.
    Clock {
        now: SystemTime,
        tolerance: Duration,
    },
    /// For one level, whatever it is doing.
    Aside {
        level: usize,
        aside: Aside,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Aside {
    /// Starts a session, whose bytes are the requests and the events of one copy or `Run`.
    Open(u64),
    Session(u64, Frame),
    /// Stop in the kernel's gdb stub.
    Break,
    /// Input for the console of the level's guest.
    Type(Chunk),
    /// End a measured command, as a shutdown would.
    EndPrograms,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// A level's agent is running.
    Up {
        level: usize,
        kernel: String,
    },
    /// The switches that a hypervisor has, or why it has none.
    Switchable {
        level: usize,
        switches: Result<Switches, String>,
    },
    /// The level two below this one gets no SVE, which would crash this level's kernel.
    SveWithheld {
        level: usize,
    },
    /// A hypervisor cannot lend the stack's devices, so it and those below relay.
    FellBack {
        level: usize,
        cause: String,
    },
    Console {
        level: usize,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    /// A level cannot go on. This ends the stack.
    Ended {
        level: usize,
        end: End,
    },
    Stdout(#[serde(with = "serde_bytes")] Vec<u8>),
    Stderr(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The command has taken so many more bytes of its input.
    InputTaken(usize),
    /// The guest asked to shut down, so its programs have been ended. `Exited` follows.
    ShutDown(Shutdown),
    /// The command's status, as a shell gives it. Outside a session, its disks and shares have been
    /// flushed. One archive per requested path follows.
    Exited(u8),
    /// Replaces the rest of an archive.
    CopyFailed(String),
    Chunk(Chunk),
    /// Follows the copies. No write was lost, and the stack may be ended.
    Finished,
    /// Every hypervisor acts on this on its way up, and L0 answers `Request::Resume`.
    Rendezvous(Rendezvous),
    Measured(Box<Measurement>),
    /// A piece of L0's trap log, before the `Measured` that it belongs to.
    Traps {
        vcpu: usize,
        bytes: Chunk,
    },
    /// In place of those: why L0 cannot log its traps.
    NoTrapLog(String),
    /// A piece of a level's `/proc/kallsyms`, which comes once, before its first `Measured`.
    Symbols {
        level: usize,
        text: Chunk,
    },
    Counters(TrapCounters),
    Check(CheckEvent),
    /// The deepest level's system has started.
    Ready,
    Session {
        level: usize,
        id: u64,
        frame: Frame,
    },
}

/// A piece of a byte stream. An empty one ends the stream.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Chunk(#[serde(with = "serde_bytes")] pub Vec<u8>);

/// Where a copy goes, by the rules of `cp -r`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CopyTarget {
    pub path: PathBuf,
    /// The source's own name, used when `path` is a directory.
    pub name: OsString,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub program: OsString,
    pub args: Vec<OsString>,
    pub terminal: Option<Terminal>,
    pub copy_out: Vec<PathBuf>,
    /// Laid over the stack's.
    pub surroundings: Surroundings,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Surroundings {
    /// Of two with one name, the later counts.
    pub variables: Vec<(OsString, OsString)>,
    pub directory: Option<PathBuf>,
}

impl Surroundings {
    pub fn over(mut self, base: &Self) -> Self {
        self.variables.splice(..0, base.variables.iter().cloned());
        self.directory = match (&base.directory, self.directory) {
            (Some(base), Some(own)) => Some(base.join(own)),
            (base, own) => own.or(base.clone()),
        };
        self
    }

    /// The error says why the directory will not do.
    pub fn apply(&self, command: &mut Command) -> Result<(), String> {
        command.envs(self.variables.iter().cloned());
        if let Some(directory) = &self.directory {
            if !directory.is_dir() {
                let directory = directory.display();
                return Err(format!(
                    "there is no directory {directory}; correct --workdir"
                ));
            }
            command.current_dir(directory);
        }
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Terminal {
    /// The value of `TERM`.
    pub kind: OsString,
    pub size: WindowSize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}
