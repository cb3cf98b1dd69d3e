//! Faults of KVM that the series fix, on bare KVM.
