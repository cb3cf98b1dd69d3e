//! Finds, fetches or builds the files that a plan names.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nestvm_images::{Cache, KernelSpec};
use nestvm_protocol::{self as protocol, Fixtures, Guest, Installer};

use super::values::{Kernel, Vmm};
use super::{Level, Needs};
use crate::host::Host;
use crate::workload::Equipment;

/// Refuses a file of the user's that cannot serve.
pub fn check(level: &Level) -> Result<()> {
    if let Kernel::Image(path) = &level.kernel {
        users_image(path)?;
    }
    if let Vmm::Firecracker(path) | Vmm::CloudHypervisor(path) = &level.vmm {
        nestvm_images::check_guest_program(path).with_context(|| {
            let (path, name) = (path.display(), level.vmm.name());
            format!("cannot use {path}, which must be a static arm64 build of {name}")
        })?;
    }
    Ok(())
}

pub fn guests(cache: &Cache, levels: &[Level], needs: &Needs) -> Result<Vec<Guest>> {
    let switches = needs
        .variant
        .as_ref()
        .map(|variant| variant.switches(levels.len()));
    let guest = |(hypervisor, level): (usize, &Level)| {
        Ok(Guest {
            kernel: kernel(cache, &level.kernel)?,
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
    levels.iter().enumerate().map(guest).collect()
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

pub fn kernel(cache: &Cache, kernel: &Kernel) -> Result<PathBuf> {
    match *kernel {
        Kernel::Built { release, series } => nestvm_images::kernel(
            cache,
            &KernelSpec {
                release,
                series,
                ..Default::default()
            },
        ),
        Kernel::Image(ref path) => users_image(path),
    }
}

fn vmm(cache: &Cache, vmm: &Vmm) -> Result<protocol::Vmm> {
    Ok(match vmm {
        Vmm::Nestvm => protocol::Vmm::Nestvm,
        Vmm::Qemu => protocol::Vmm::Qemu(nestvm_images::guest_qemu(cache)?),
        Vmm::Firecracker(path) => protocol::Vmm::Firecracker(path.canonicalize()?),
        Vmm::CloudHypervisor(path) => protocol::Vmm::CloudHypervisor(path.canonicalize()?),
    })
}

fn users_image(path: &Path) -> Result<PathBuf> {
    let open = || {
        ensure!(path.metadata()?.is_file(), "it is not a file");
        File::open(path)?;
        Ok(path.canonicalize()?)
    };
    open().with_context(|| {
        format!(
            "the kernel {} is neither 7.3, 6.18 nor a readable image",
            path.display()
        )
    })
}
