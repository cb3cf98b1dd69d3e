//! Harnesses for all that the VMM parses, which `fuzz/` runs. This is no stable interface.
//!
//! Each turns arbitrary bytes into input that is mostly well formed, so that it gets past the first
//! check, and panics if a property fails. It returns whether the VMM accepted any of that input.

mod boot;
mod choices;
mod host_side;
mod json;
mod loans;
mod mmds;
mod registers;
mod requests;
mod rings;
mod snapshot;

pub use boot::boot_image;
pub use choices::Choices;
pub use loans::loan_pages;
pub use mmds::mmds;
pub use registers::{mmio_registers, pci_registers};
pub use requests::{config, http};
pub use rings::{balloon, block, entropy, folder, net, vsock};
pub use snapshot::{snapshot_devices, snapshot_files};
