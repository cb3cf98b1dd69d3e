//! What a node does with requests: passes them on to its guests, or carries them out.

mod guests;
mod local;
mod peers;
mod servers;
mod session;
mod timing;
mod upward;
mod worker;

pub use guests::{Guests, forward};
pub use timing::{time_guest, warm_up};
pub use upward::News;
pub use worker::work;
