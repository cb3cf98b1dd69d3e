//! What can be asked of, and changed in, a VM's devices once it has started.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};

use super::virtio::balloon::Balloon;
use super::virtio::block::Block;
use super::virtio::entropy::Entropy;
use super::virtio::handle::Handle;
use super::virtio::net::Net;
use super::virtio::{Counters, Device};
use crate::config::RateLimiter;

/// A change that fails changes nothing. In a limiter, an omitted bucket is kept and a zeroed one
/// is removed.
#[derive(Default)]
pub struct Devices {
    pub(crate) balloon: Option<Handle<Balloon>>,
    /// By id.
    pub(crate) drives: BTreeMap<String, Handle<Block>>,
    /// By id.
    pub(crate) interfaces: BTreeMap<String, Handle<Net>>,
    pub(crate) entropy: Option<Handle<Entropy>>,
}

impl Devices {
    /// Giving the present path again makes the guest see that the file has been resized.
    pub fn update_drive(
        &self,
        id: &str,
        path: Option<&Path>,
        limiter: Option<&RateLimiter>,
    ) -> Result<()> {
        let drive = self.drives.get(id);
        let drive = drive.with_context(|| format!("the VM has no drive `{id}`"))?;
        if let Some(path) = path {
            // Opening can be slow, so the guest keeps the device meanwhile.
            let disk = drive.inspect(Block::disk).reopen(path);
            let disk = disk.with_context(|| format!("drive `{id}` ({})", path.display()))?;
            drive.update(|block| block.replace_disk(disk));
        }
        drive.update(|block| block.update_limiter(limiter));
        Ok(())
    }

    pub fn update_interface(
        &self,
        id: &str,
        rx: Option<&RateLimiter>,
        tx: Option<&RateLimiter>,
    ) -> Result<()> {
        let interface = self.interfaces.get(id);
        interface
            .with_context(|| format!("the VM has no network interface `{id}`"))?
            .update(|net| net.update_limiters(rx, tx))
    }

    fn balloon(&self) -> Result<&Handle<Balloon>> {
        let balloon = self.balloon.as_ref();
        balloon.context("the VM has no balloon; configure one before it starts")
    }

    pub fn resize_balloon(&self, amount_mib: u32) -> Result<()> {
        self.balloon()?.update(|balloon| balloon.resize(amount_mib));
        Ok(())
    }

    pub fn set_balloon_interval(&self, seconds: u16) -> Result<()> {
        self.balloon()?
            .update(|balloon| balloon.set_interval(seconds))
    }

    pub fn balloon_statistics(&self) -> Result<Counters> {
        self.balloon()?.inspect(Balloon::statistics)
    }

    /// Counts since this process created the devices, grouped as in Firecracker's metrics.
    pub fn counters(&self) -> BTreeMap<String, Counters> {
        fn group<D: Device>(name: String, handle: &Handle<D>) -> (String, Counters) {
            (name, handle.inspect(D::counters))
        }
        let (drives, interfaces) = (self.drives.iter(), self.interfaces.iter());
        (drives.map(|(id, each)| group(format!("block_{id}"), each)))
            .chain(interfaces.map(|(id, each)| group(format!("net_{id}"), each)))
            .chain(self.balloon.iter().map(|it| group("balloon".into(), it)))
            .chain(self.entropy.iter().map(|it| group("entropy".into(), it)))
            .collect()
    }
}
