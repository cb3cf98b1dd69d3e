//! Every call into KVM.

mod gic;
mod gic_state;
pub mod host;
pub mod nv2;
mod routes;
mod running;
mod skip;
mod threads;
mod vcpu;
mod vcpu_extras;
mod vcpu_state;
mod vm;

pub use running::RunningVm;
