//! What `nestvm` and the agents of a stack say to each other.
//!
//! Requests travel down the tree of agents and events travel up. Both ends
//! always come from the same build, so this is neither a stored format nor an
//! interface for other programs.
#![allow(missing_docs)]

mod boot_args;
pub mod check;
mod command;
mod driver;
mod end;
mod entry;
mod initrd;
mod job;
mod latency;
mod level;
mod link;
mod message;
mod node_id;
mod plan;
mod programs;
pub mod sessions;
pub mod values;

pub use boot_args::*;
pub use command::*;
pub use driver::*;
pub use end::*;
pub use entry::Entry;
pub use initrd::{MODULES, PRELOADED_REQUESTS, write_initrd};
pub use job::*;
pub use latency::Latency;
pub use level::{LevelConfig, LevelOptions};
pub use link::{CHUNK_BYTES, Chunk, ChunkReader, ChunkWriter, Receiver, Sender};
pub use message::*;
pub use nestvm_stats::TrapCounters;
pub use node_id::{MAX_DEPTH, NodeId};
pub use plan::*;
pub use programs::{Mapping, ProgramFact};
pub use values::{
    El2, FAULT_AROUND_FILE, FOLIOS_FILE, FpUse, Io, IoEnd, Memory, Pages, SveLength, Switches,
    Transport, Vcpus,
};
