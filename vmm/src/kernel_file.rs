//! Checks and unpacks a kernel without starting a VM, for `nestvm`.

use std::path::Path;

use anyhow::Result;

use crate::boot::{self, kernel};
use crate::resources::open_sized;

/// Ten times a distribution's kernel. Only what the kernel fills is ever touched.
const MAX_LEN: usize = 1 << 30;

/// A kernel that the VMM would boot, given enough RAM.
pub struct KernelFile {
    /// As a raw `Image`, padded to its size in memory.
    pub image: Vec<u8>,
}

impl KernelFile {
    /// Refuses what the VMM would, in the same words.
    pub fn read(path: &Path) -> Result<Self> {
        let mut space = vec![0; MAX_LEN];
        let place = kernel::load(open_sized(path)?.0, &mut space)?;
        space.truncate(place.end);
        space.drain(..place.start);
        space.shrink_to_fit();
        Ok(Self { image: space })
    }

    /// A warning, if it is too old for an EL2 that always has VHE.
    pub fn el2_hint(&self) -> Option<String> {
        boot::too_old_for_vhe_only(&self.image)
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
            assert!(KernelFile::read(file.path()).unwrap().image == image);
        }
    }
}
