//! A stack's disks and shares, as their owner knows them.

use std::path::PathBuf;

use anyhow::{Error, Result};
use nestvm_protocol::{Disk, LostWrite, flush_disks};

use crate::host::Startup;
use crate::progress::printable;

/// A write that was not kept.
#[derive(Debug, thiserror::Error)]
#[error("a write to {0}")]
pub struct Loss(String);

pub struct Storage {
    disks: Vec<Disk>,
    folders: Vec<PathBuf>,
    pub is_writable: bool,
}

impl Storage {
    pub fn of(startup: &Startup) -> Self {
        let attachments = &startup.plan.attachments;
        // Only one of the two knows the folders.
        let shares = startup.served.iter().chain(&attachments.shares);
        Self {
            disks: attachments.disks.clone(),
            folders: shares.filter_map(|share| share.folder.clone()).collect(),
            is_writable: attachments.has_storage(),
        }
    }

    pub fn flush(&self) -> Result<()> {
        flush_disks(&self.disks).map_err(|lost| self.loss_on_disk(&lost))
    }

    pub fn loss_on_disk(&self, LostWrite { disk, cause }: &LostWrite) -> Error {
        let cause = printable(cause);
        Error::new(Loss(match self.disks.get(*disk) {
            Some(disk) => format!(
                "the disk {} was lost: {cause}; mend its storage, and check the image \
                 before you use it again",
                disk.path.display()
            ),
            None => format!(
                "the workloads' own disk was lost: {cause}; give the level that holds it \
                 more memory, or on a real host more room in TMPDIR"
            ),
        }))
    }

    pub fn loss_in_share(&self, share: usize, cause: &str) -> Error {
        let folder = self.folders.get(share).cloned().unwrap_or_default();
        Error::new(Loss(format!(
            "the share {} was lost: {}; mend its storage, and check the files that the \
             guest was writing",
            folder.display(),
            printable(cause)
        )))
    }
}
