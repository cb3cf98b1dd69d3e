//! The kernel series' switches. A host's are set for one VM and vanish with it, so no host is ever
//! left changed.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nestvm_protocol::{Guest, Pages, Switches};
use nestvm_stats::debugfs;

use super::pages;
use crate::init::is_boot_arg_set;

const PARAMETERS: &str = "/sys/module/kvm_arm/parameters";

/// Needs no privilege.
pub fn kernel_has_series() -> bool {
    Path::new(PARAMETERS).join("nested_fp_elision").exists()
}

/// For a deepest level that has KVM, whose guests are the user's own. Only a guest may call it,
/// since this outlasts any VM. What the level's boot arguments set is left alone.
pub fn set_for_users_guests(on: Option<&Switches>) -> Result<()> {
    if !Path::new("/dev/kvm").exists() || !kernel_has_series() {
        return Ok(());
    }
    if let Some(on) = on {
        for file in fs::read_dir(PARAMETERS)? {
            let file = file?;
            let parameter = file.file_name().to_string_lossy().into_owned();
            if let Some(name) = parameter.strip_prefix("nested_")
                && !is_boot_arg_set(&format!("kvm_arm.{parameter}"))
            {
                write(&file.path(), on.contains(name))?;
            }
        }
    }
    pages::use_folios_with(None);
    Ok(())
}

fn write(switch: &Path, is_on: bool) -> Result<()> {
    fs::write(switch, if is_on { "Y" } else { "N" })
        .with_context(|| format!("cannot set {}", switch.display()))
}

#[derive(Clone, Default)]
pub struct Switchboard {
    files: Vec<(String, PathBuf)>,
    /// The size of this level's folios then follows the switches.
    has_small_pages: bool,
}

impl Switchboard {
    /// The switches of `guest`, in process `pid`. The error says why there are none, and the cure.
    pub fn of_vm(pid: u32, guest: &Guest) -> Result<Self> {
        let options = fs::read_dir(debugfs::vm_directory(pid)?.join("nested_opts"))
            .ok()
            .context("its kernel lacks the nestvm series")?;
        let files: Vec<(_, PathBuf)> = options
            .flatten()
            .map(|file| (file.file_name().to_string_lossy().into_owned(), file.path()))
            .collect();
        for (_, path) in &files {
            let opened = fs::File::options().write(true).open(path);
            opened.context("it may not write to debugfs; turn kernel lockdown off")?;
        }
        Ok(Self {
            files,
            has_small_pages: guest.machine.config.pages == Pages::Small,
        })
    }

    /// The same switches as every later VM of this level starts with them.
    pub fn of_future_vms(&self) -> Self {
        let parameter = |name: String| {
            let path = format!("{PARAMETERS}/nested_{name}");
            (name, path.into())
        };
        Self {
            files: self.names().into_iter().map(parameter).collect(),
            ..*self
        }
    }

    pub fn names(&self) -> Switches {
        self.files.iter().map(|(name, _)| name.clone()).collect()
    }

    /// Turns the switches in `on` on, and all others off.
    pub fn set(&self, on: &Switches) -> Result<()> {
        if self.has_small_pages {
            pages::use_folios_with(Some(on));
        }
        (self.files.iter()).try_for_each(|(name, path)| write(path, on.contains(name)))
    }
}
