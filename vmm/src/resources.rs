//! Opens the host files that a configuration names.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};

use crate::boot::{self, Images};
use crate::config::{Balloon, Entropy, VmConfig};
use crate::devices::virtio::block::Disk;
use crate::devices::virtio::net::Interface;
use crate::memory::Ram;
use crate::socket::Listener;

/// All that a VM needs from the host, KVM apart.
pub struct Resources {
    /// With the kernel and the initrd in place.
    pub ram: Ram,
    pub images: Images,
    pub backends: Backends,
    pub stats: Option<Listener>,
}

/// The host's side of each virtio device.
#[derive(Default)]
pub struct Backends {
    /// In the guest's order.
    pub disks: Vec<Disk>,
    pub interfaces: Vec<Interface>,
    pub balloon: Option<Balloon>,
    pub entropy: Option<Entropy>,
    /// With the guest's address.
    pub vsock: Option<(Listener, u32)>,
}

impl Backends {
    pub fn open(config: &VmConfig) -> Result<Self> {
        let mut drives: Vec<_> = config.drives.iter().collect();
        drives.sort_by_key(|drive| !drive.is_root_device);
        let disks = drives.into_iter().map(|drive| {
            let (id, path) = (&drive.drive_id, drive.path_on_host.display());
            Disk::open(drive).with_context(|| format!("drive `{id}` ({path})"))
        });
        let disks = disks.collect::<Result<_>>()?;

        let interfaces = config.network_interfaces.iter().map(|interface| {
            let (id, tap) = (&interface.iface_id, &interface.host_dev_name);
            Interface::open(interface).with_context(|| format!("network interface `{id}` ({tap})"))
        });
        let interfaces = interfaces.collect::<Result<_>>()?;

        let vsock = config.vsock.as_ref().map(|vsock| {
            let listener = Listener::bind(&vsock.uds_path).context("vsock.uds_path")?;
            anyhow::Ok((listener, vsock.guest_cid))
        });
        let vsock = vsock.transpose()?;
        Ok(Self {
            disks,
            interfaces,
            balloon: config.balloon.clone(),
            entropy: config.entropy.clone(),
            vsock,
        })
    }

    pub fn count(&self) -> usize {
        self.disks.len()
            + self.interfaces.len()
            + usize::from(self.vsock.is_some())
            + usize::from(self.balloon.is_some())
            + usize::from(self.entropy.is_some())
    }
}

impl Resources {
    pub fn open(config: &VmConfig) -> Result<Self> {
        let machine = &config.machine_config;
        let mut ram = Ram::allocate(machine.mem_size_mib, machine.huge_pages)?;
        let images = boot::load(&config.boot_source, ram.bytes_mut())?;
        Ok(Self {
            ram,
            images,
            backends: Backends::open(config)?,
            stats: bind_stats(config)?,
        })
    }
}

pub fn bind_stats(config: &VmConfig) -> Result<Option<Listener>> {
    let stats = config.nested.stats_uds_path.as_deref().map(Listener::bind);
    stats.transpose().context("nested.stats_uds_path")
}

/// Opens a regular file or a block device, and finds its size. Opening a FIFO could block for ever.
pub fn open_sized(path: &Path, writable: bool) -> Result<(File, u64)> {
    use std::io::{Seek, SeekFrom};
    use std::os::unix::fs::FileTypeExt;

    let kind = path.metadata()?.file_type();
    anyhow::ensure!(
        kind.is_file() || kind.is_block_device(),
        "not a regular file or a block device"
    );
    let mut file = File::options().read(true).write(writable).open(path)?;
    let size = file.seek(SeekFrom::End(0))?;
    file.rewind()?;
    Ok((file, size))
}
