use crate::devices::virtio::testing::*;
use crate::machine::Transport;
use crate::resources::Backends;

#[test]
fn a_vm_without_a_balloon_says_so() {
    let guest = Guest::new(Transport::Mmio, Backends::default());
    let error = guest.devices.resize_balloon(1).unwrap_err();
    assert!(error.to_string().contains("no balloon"));
}
