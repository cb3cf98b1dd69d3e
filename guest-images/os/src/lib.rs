//! Files, archives and child processes, for all of nestvm's programs. It knows nothing of stacks.

pub mod archive;
pub mod inode;
mod members;
mod mounted_file;
mod process;
mod replace;
mod scratch;
pub mod xattr;

pub use members::Members;
pub use process::{end_with_this_thread, raise_open_file_limit};
pub use replace::{Durability, Replacement, check_replaceable, replace};
pub use scratch::ScratchDir;
