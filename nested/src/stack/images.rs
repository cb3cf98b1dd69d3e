//! Finds, fetches or builds the files that a plan names.

use anyhow::{Context, Result};
use nestvm_images::Cache;
use nestvm_protocol::{self as protocol, Fixtures, Guest, Installer};

use super::kernels::Bootable;
use super::values::Vmm;
use super::{Level, Needs};
use crate::host::Host;
use crate::workload::Equipment;

/// Refuses a program of the user's that cannot serve.
pub fn check(vmm: &Vmm) -> Result<()> {
    if let Some(path) = vmm.path() {
        nestvm_images::check_guest_program(path).with_context(|| {
            let (path, name) = (path.display(), vmm.name());
            format!("cannot use {path}, which must be a static arm64 build of {name}")
        })?;
    }
    Ok(())
}

pub fn guests(
    cache: &Cache,
    levels: &[Level],
    kernels: Vec<Bootable>,
    needs: &Needs,
) -> Result<Vec<Guest>> {
    let switches = needs
        .variant
        .as_ref()
        .map(|variant| variant.switches(levels.len()));
    let guest = |(hypervisor, (level, kernel)): (usize, (&Level, Bootable))| {
        Ok(Guest {
            kernel: kernel.image,
            modules: kernel.modules,
            boot_args: level.boot_args.clone(),
            vcpus: level.vcpus,
            memory_mib: level.memory_mib,
            entry: level.entry,
            sve: level.sve,
            transport: level.transport,
            vmm: vmm(cache, &level.vmm)?,
            scratch_disk: needs.equipment.scratch_disk && hypervisor + 1 == levels.len(),
            switches: switches
                .as_ref()
                .map(|switches| switches[hypervisor].clone()),
        })
    };
    levels.iter().zip(kernels).enumerate().map(guest).collect()
}

pub fn fixtures(cache: &Cache, equipment: Equipment, host: Host) -> Result<Fixtures> {
    let installer = || {
        nestvm_images::install_set(cache).map(|set| Installer {
            mkfs: set.mkfs,
            packages: set.packages,
        })
    };
    Ok(Fixtures {
        blank_disk: equipment.blank_disk,
        network: equipment.network.then(|| host.network()).transpose()?,
        vsock_server: equipment.vsock_server,
        installer: equipment.packages.then(installer).transpose()?,
        boots: equipment.boots,
        watch_memory: equipment.watch_memory,
    })
}

fn vmm(cache: &Cache, vmm: &Vmm) -> Result<protocol::Vmm> {
    Ok(match vmm {
        Vmm::Nestvm => protocol::Vmm::Nestvm,
        Vmm::Qemu => protocol::Vmm::Qemu(nestvm_images::guest_qemu(cache)?),
        Vmm::Firecracker(path) => protocol::Vmm::Firecracker(path.canonicalize()?),
        Vmm::CloudHypervisor(path) => protocol::Vmm::CloudHypervisor(path.canonicalize()?),
    })
}
