//! The result file, and the reports that are made from it.

mod answer;
mod bars;
mod change;
mod counts;
pub mod csv;
mod dimension;
mod environment;
mod file;
pub mod gate;
pub mod gather;
mod glossary;
pub mod html;
mod key;
mod labels;
mod memory;
mod notes;
pub mod numbers;
pub mod plot;
pub mod rates;
mod run;
pub mod statistics;
pub mod tables;
mod unnested;
mod view;
mod window;

pub use environment::{Clock, Environment};
pub use file::Results;
#[cfg(test)]
pub use file::tests::sample;
pub use key::{Key, Setup};
pub use run::{LevelCost, Run};
pub use tables::describe;
