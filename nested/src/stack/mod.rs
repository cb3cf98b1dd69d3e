//! A stack: from what the user asked for, to a plan, to running levels.

mod console;
mod file;
mod images;
mod kernels;
mod launch;
mod layout;
mod running;
mod settings;
pub mod values;

pub use launch::{Launch, Launcher, Needs};
pub use layout::Level;
pub use running::Stack;
pub use settings::StackArgs;
