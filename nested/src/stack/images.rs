//! Finds, fetches or builds the files that a plan names.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nestvm_images::{Cache, Imported, KernelSpec, import_kernel};
use nestvm_protocol::{self as protocol, Entry, Fixtures, Guest, Installer};
use nestvm_vmm::kernel_file::too_old_for_vhe_only;

use super::values::{Kernel, Vmm};
use super::{Level, Needs};
use crate::host::Host;
use crate::progress;
use crate::workload::Equipment;

/// Refuses a file of the user's that cannot serve.
pub fn check((number, level): (usize, &Level)) -> Result<()> {
    if let Kernel::Image(path) = &level.kernel {
        let hint = too_old_for_vhe_only(&users_image(path)?.release);
        if let Some(hint) = hint.filter(|_| number > 0 && level.entry == Entry::El2) {
            progress::say(format_args!("L{number}: {hint}"));
        }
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
        let (kernel, modules) = kernel(cache, &level.kernel)?;
        Ok(Guest {
            kernel,
            modules,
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

/// A raw `Image`, and the directory of its modules if it has any.
pub fn kernel(cache: &Cache, kernel: &Kernel) -> Result<(PathBuf, Option<PathBuf>)> {
    let imported = match *kernel {
        Kernel::Built { release, series } => {
            let spec = KernelSpec {
                release,
                series,
                ..Default::default()
            };
            return Ok((nestvm_images::kernel(cache, &spec)?, None));
        }
        Kernel::Debian => import_kernel(cache, &nestvm_images::debian_kernel(cache)?)?,
        Kernel::Image(ref path) => users_image(path)?,
    };
    Ok((imported.image, imported.modules))
}

fn vmm(cache: &Cache, vmm: &Vmm) -> Result<protocol::Vmm> {
    Ok(match vmm {
        Vmm::Nestvm => protocol::Vmm::Nestvm,
        Vmm::Qemu => protocol::Vmm::Qemu(nestvm_images::guest_qemu(cache)?),
        Vmm::Firecracker(path) => protocol::Vmm::Firecracker(path.canonicalize()?),
        Vmm::CloudHypervisor(path) => protocol::Vmm::CloudHypervisor(path.canonicalize()?),
    })
}

fn users_image(path: &Path) -> Result<Imported> {
    let open = || {
        ensure!(path.metadata()?.is_file(), "it is not a file");
        Ok(File::open(path)?)
    };
    open().with_context(|| {
        format!(
            "the kernel {} is neither 7.3, 6.18 nor a readable image",
            path.display()
        )
    })?;
    import_kernel(&Cache::open()?, path)
        .with_context(|| format!("cannot use the kernel {}", path.display()))
}
