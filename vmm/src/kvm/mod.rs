//! Every call into KVM.

mod gic;
mod gic_state;
mod host;
mod nv2;
mod routes;
mod running;
mod skip;
mod statistics;
mod threads;
mod vcpu;
mod vcpu_extras;
mod vcpu_state;
mod vm;

pub use host::probe;
pub use nv2::guests_can_see_nv2;
pub use running::RunningVm;
