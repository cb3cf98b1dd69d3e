//! Launches stacks of nested guests on arm64 KVM, and measures what each level costs.
//!
//! Programs should use the `nestvm` command and its JSON. The library offers only what
//! benchmarks need: [`Bench`].

mod arguments;
mod bench;
mod case;
mod commands;
mod copies;
mod gather;
mod host;
mod input;
mod matrix;
mod meter;
mod named;
mod output;
mod profile;
mod progress;
mod results;
mod stack;
mod stdio;
mod stop;
mod variant;
mod workload;

pub use bench::{Bench, Cost};
pub use commands::main;
