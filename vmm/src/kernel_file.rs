//! Checks and unpacks a kernel without starting a VM, for `nestvm`.

use std::path::Path;

use anyhow::Result;

use crate::boot::kernel;
pub use crate::boot::kernel::page_bytes;
pub use crate::boot::too_old_for_vhe_only;
use crate::resources::open_sized;

/// Ten times a distribution's kernel. Only what the kernel fills is ever touched.
const MAX_LEN: usize = 1 << 30;

/// A kernel that the VMM would boot, given enough RAM.
pub struct KernelFile {
    /// As a raw `Image`, padded to its size in memory.
    pub image: Vec<u8>,
    /// The file was not a raw `Image` already.
    pub was_packed: bool,
}

impl KernelFile {
    /// Refuses what the VMM would, in the same words.
    pub fn read(path: &Path) -> Result<Self> {
        let mut space = vec![0; MAX_LEN];
        let place = kernel::load(open_sized(path)?.0, &mut space)?;
        space.truncate(place.end);
        space.drain(..place.start);
        space.shrink_to_fit();
        let was_packed = !kernel::is_raw(open_sized(path)?.0)?;
        Ok(Self {
            image: space,
            was_packed,
        })
    }

    /// Empty if the kernel has no banner.
    pub fn release(&self) -> String {
        kernel::release(&self.image).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::boot::samples;

    #[test]
    fn every_packaging_gives_the_raw_image() {
        let (file, image) = (
            tempfile::NamedTempFile::new().unwrap(),
            samples::image(0x2000),
        );
        for package in samples::PACKAGINGS {
            std::fs::write(&file, package(&image)).unwrap();
            let kernel = KernelFile::read(file.path()).unwrap();
            assert!(kernel.image == image);
            assert_eq!(kernel.was_packed, package(&image) != image);
        }
    }
}
