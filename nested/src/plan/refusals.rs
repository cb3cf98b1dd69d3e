//! What a host or a VMM cannot give a stack.

use anyhow::{Result, ensure};
use nestvm_protocol::IoEnd;

use super::facts::Facts;
use super::request::StackRequest;
use super::workloads::Need;
use crate::host::Host;
use crate::options::ImageSource;

pub fn refuse_the_impossible(request: &StackRequest, facts: &Facts) -> Result<()> {
    let (attached, depth) = (&request.attached, request.depth());
    let vmm = request.shape.vmm.kind.traits();
    let is_uncached = request.io_end == IoEnd::Host;
    ensure!(
        vmm.can_bypass_cache
            || !(attached.disks.iter()).any(|disk| disk.bypass_cache || is_uncached),
        "{} cannot bypass its level's page cache; drop `,direct`, or use another --vmm",
        vmm.title
    );
    ensure!(
        !attached.has_devices() || !facts.is_remote,
        "disks and ports do not cross ssh, nor do images and shares, and Slurm is no different; run nestvm on that machine"
    );
    ensure!(
        !attached.has_devices() || facts.host != Host::Kvm || depth > 0,
        "depth 0 is this machine, which keeps its own disks and network; use --depth 1"
    );
    if request.peers > 0 {
        refuse_to_share(request, facts)?;
    }
    if let Some(application) = request.application {
        let has_client_on_host =
            facts.host == Host::Kvm && application.server.is_some() && request.end_of_io() == 0;
        ensure!(
            !has_client_on_host || matches!(application.image, ImageSource::Debian(_)),
            "the client would run on this machine, which mounts only images that are made from \
             `packages`; use those in place of `image`, or --reach above from depth 2"
        );
    }
    if let Some(level) = request.debugged_level {
        ensure!(
            level <= depth,
            "--gdb names L{level}, and the stack ends at L{depth}"
        );
        ensure!(
            level > 0 || facts.host == Host::Emulator && !facts.is_remote,
            "--gdb reaches L0 only in this machine's emulator; name another level"
        );
    }
    Ok(())
}

/// Several guests can have only devices that their hypervisor creates for each.
fn refuse_to_share(request: &StackRequest, facts: &Facts) -> Result<()> {
    ensure!(
        !request.attached.has_devices(),
        "several guests cannot share an application's image, nor your own disks, shares or network; drop --guests"
    );
    ensure!(
        request.end_of_io() + 1 == request.depth(),
        "several guests cannot share the host's devices; drop --guests, or use --reach above"
    );
    ensure!(
        !request.needs(Need::TcpServer) || facts.host == Host::Emulator || request.depth() > 1,
        "a stack gets one network of this machine's, and each guest needs its own; drop --guests, or start at depth 2"
    );
    Ok(())
}
