//! One guest, in a VMM's process.

mod api;
mod config;
mod counters;
mod devices;
mod facts;
mod listener;
mod loan;
mod pages;
mod prepared;
mod running;
mod switches;
mod vmms;

pub use api::Api;
pub use config::VSOCK_SOCKET;
pub use counters::Counters;
pub use facts::{ThisLevel, print_capabilities};
pub use prepared::{PreparedVm, Start};
pub use running::Vm;
pub use switches::{Switchboard, set_for_users_guests};
