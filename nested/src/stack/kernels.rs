//! Finds, fetches or builds each level's kernel.

use std::cell::RefCell;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nestvm_images::{Cache, Imported, PageSize, import_kernel};
use nestvm_protocol::Entry;
use nestvm_vmm::kernel_file::too_old_for_vhe_only;

use super::Level;
use super::values::Kernel;
use crate::progress;

#[derive(Clone)]
pub struct Bootable {
    /// A raw `Image`.
    pub image: PathBuf,
    pub modules: Option<PathBuf>,
    pub pages: PageSize,
    /// Empty unless it was built elsewhere.
    release: String,
}

/// The kernels that one command has asked for, so that each is read once.
#[derive(Default)]
pub struct Kernels(RefCell<Vec<(Kernel, Bootable)>>);

impl Kernels {
    /// Refuses a file of the user's that cannot serve.
    pub fn check(&self, number: usize, level: &Level) -> Result<()> {
        if matches!(level.kernel, Kernel::Image(_)) {
            let hint = too_old_for_vhe_only(&self.get(&level.kernel)?.release);
            if let Some(hint) = hint.filter(|_| number > 0 && level.entry == Entry::El2) {
                progress::say(format_args!("L{number}: {hint}"));
            }
        }
        Ok(())
    }

    /// The kernels of L1 and the levels below, on a host with the pages `above`.
    pub fn of_guests(&self, guests: &[Level], mut above: PageSize) -> Result<Vec<Bootable>> {
        let kernel = |(number, level): (usize, &Level)| {
            // KVM shadows a guest hypervisor's page tables only if it can map each page by itself.
            let smallest = match level.entry {
                Entry::El1 => PageSize::Kib4,
                _ => above,
            };
            let mut kernel = level.kernel.clone();
            if let Kernel::Built { pages, .. } = &mut kernel {
                *pages = smallest.max(*pages);
            }
            let bootable = self.get(&kernel)?;
            if bootable.pages < smallest {
                bail!(
                    "L{number} cannot be a hypervisor: the kernel {kernel} has {} pages, and KVM \
                     needs them as large as L{}'s, {above}; use such a kernel, or --kernel 7.3",
                    bootable.pages,
                    number - 1
                );
            }
            above = bootable.pages;
            Ok(bootable)
        };
        (1..).zip(guests).map(kernel).collect()
    }

    pub fn get(&self, kernel: &Kernel) -> Result<Bootable> {
        let mut known = self.0.borrow_mut();
        if let Some((_, bootable)) = known.iter().find(|(name, _)| name == kernel) {
            return Ok(bootable.clone());
        }
        let bootable = obtain(&Cache::open()?, kernel)?;
        known.push((kernel.clone(), bootable.clone()));
        Ok(bootable)
    }
}

fn obtain(cache: &Cache, kernel: &Kernel) -> Result<Bootable> {
    let imported = match kernel {
        Kernel::Built { spec, pages } => {
            return Ok(Bootable {
                image: nestvm_images::kernel_with_pages(cache, spec, *pages)?,
                modules: None,
                pages: *pages,
                release: String::new(),
            });
        }
        Kernel::Debian => import_kernel(cache, &nestvm_images::debian_kernel(cache)?)?,
        Kernel::Image(path) => users_image(cache, path)?,
    };
    Ok(Bootable {
        image: imported.image,
        modules: imported.modules,
        pages: imported.pages,
        release: imported.release,
    })
}

fn users_image(cache: &Cache, path: &Path) -> Result<Imported> {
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
    import_kernel(cache, path).with_context(|| format!("cannot use the kernel {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stack::layout::lay_out;

    #[test]
    fn built_hypervisors_take_on_the_hosts_pages() {
        let bootable = |name: &str, pages| {
            let bootable = Bootable {
                image: name.into(),
                modules: None,
                pages,
                release: String::new(),
            };
            (name.parse().unwrap(), bootable)
        };
        let kernels = Kernels(RefCell::new(vec![
            bootable("7.3", PageSize::Kib4),
            bootable("7.3-64k", PageSize::Kib64),
        ]));
        let levels = lay_out(vec![Default::default(); 3], &Default::default()).unwrap();
        let chosen = kernels.of_guests(&levels, PageSize::Kib64).unwrap();
        let names: Vec<_> = chosen.iter().map(|kernel| &kernel.image).collect();
        assert_eq!(names, ["7.3-64k", "7.3-64k", "7.3"].map(Path::new));
    }
}
