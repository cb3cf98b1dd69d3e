//! Every call into KVM.

pub mod host;
