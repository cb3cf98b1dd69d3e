//! The API of the real program, up to the point where it needs KVM.

mod connections;
mod fleet;
mod harness;
mod openapi;
mod process;
mod settings;
