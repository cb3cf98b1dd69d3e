//! The pages of which this level makes its guests' RAM.

use std::fs;

use anyhow::{Result, ensure};
use nestvm_protocol::{FAULT_AROUND_FILE, FOLIOS_FILE, Guest, Pages, Switches};

use crate::init::{is_boot_arg_set, owns_level};

const HUGE_PAGES: &str = "/sys/kernel/mm/transparent_hugepage/enabled";

/// The switch that maps a whole folio for one fault.
const FAULT_AROUND: &str = "fault_around";

/// Sees to it that a guest that is to have small pages gets no huge ones.
pub fn prepare_for(guest: &Guest) -> Result<()> {
    if guest.machine.config.pages == Pages::Huge {
        return Ok(());
    }
    use_folios_with(guest.switches.as_ref());
    // A kernel without this file has no huge pages.
    let Ok(policy) = fs::read_to_string(HUGE_PAGES) else {
        return Ok(());
    };
    if owns_level() {
        return Ok(fs::write(HUGE_PAGES, "never")?);
    }
    let cure = match guest.vmm.traits().can_choose_pages {
        true => "madvise",
        false => "never",
    };
    ensure!(
        policy.contains("[never]") || policy.contains(&format!("[{cure}]")),
        "this machine would give {} huge pages, not small ones; write {cure} to {HUGE_PAGES}",
        guest.vmm.traits().title
    );
    Ok(())
}

/// Allocates anonymous memory in folios of 64 KiB if these switches, or else the kernel's default
/// ones, gain by that. A real host and the user's own choice are left alone.
pub fn use_folios_with(switches: Option<&Switches>) {
    let Ok(default) = fs::read_to_string(FAULT_AROUND_FILE) else {
        return;
    };
    if owns_level() && !is_boot_arg_set("thp_anon") {
        let gains = switches.map_or(default.trim() != "N", |on| on.contains(FAULT_AROUND));
        // A kernel whose pages are that large has no such folios.
        let _ = fs::write(FOLIOS_FILE, if gains { "always" } else { "never" });
    }
}
