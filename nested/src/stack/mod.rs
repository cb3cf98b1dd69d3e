//! A stack: from what the user asked for, to a plan, to running levels.

pub mod clock;
mod console;
mod conversation;
mod customise;
mod debugger;
mod description;
mod file;
mod followed_log;
mod images;
mod kernels;
mod launch;
mod launcher;
mod layout;
mod out_of_memory;
mod refusals;
mod running;
mod settings;
mod sizing;
mod stopping;
mod storage;
mod unheeded;
pub mod values;

pub use console::path_in as log_path;
pub use conversation::{Conversation, Heard, InputWindow, Line};
pub use customise::{Customs, equip};
pub use debugger::{Debugger, GdbPort};
pub use followed_log::FollowedLog;
pub use kernels::Kernels;
pub use launch::{Image, Launch, LaunchOptions};
pub use launcher::Launcher;
pub use layout::{Level, memory_to_hold};
pub use running::{GuestShutDown, Stack};
pub use settings::{LevelSettings, StackArgs};
pub use stopping::Stopping;
pub use storage::Loss;
