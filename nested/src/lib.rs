//! Launches stacks of nested guests on arm64 KVM, and measures what each level costs.
//!
//! Programs should use the `nestvm` command and its JSON. The library offers only what
//! nestvm's own benchmarks and tests need.

mod check;
mod cli;
mod host;
mod measure;
mod named;
mod options;
mod plan;
mod profile;
mod results;
mod stack;
mod term;

pub use cli::main;
pub use measure::{Bench, Cost, Scenario};
pub use plan::workloads::{WORKLOADS, Workload};
