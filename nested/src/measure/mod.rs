//! Everything that one command measures: its cells, their boots, and the meter that takes each run.

mod args;
mod assign;
mod bench;
mod boots;
mod cell;
pub mod cells;
pub mod inputs;
mod io_ends;
mod journal;
mod meter;
mod runner;
mod shard;

pub use args::Args;
pub use assign::{DEEPEST_IN_REAL_TIME, assign, clock};
pub use bench::{Bench, Cost, Scenario};
pub use boots::Boot;
pub use journal::Journal;
pub use meter::{Meter, blank_run};
pub use runner::Runner;
pub use shard::Shard;
