//! Changes to a VM that has not started.

use anyhow::{Result, ensure};

use super::{Instance, Setting};
use crate::boot::cmdline;
use crate::config::VmConfig;
use crate::resources::Part;

impl Instance {
    /// Applies a setting and opens what it names, or changes nothing.
    pub(super) fn configure(&mut self, setting: Setting) -> Result<()> {
        let mut next = self.config.clone();
        let renewed = setting.apply(&mut next)?;
        next.validate()?;
        cmdline::build(&next, self.options.transport)?;

        // The old file goes first: the new one may need its lock, its name or its path.
        self.opened.close(&renewed);
        if let Err(error) = self.opened.complete(&next) {
            self.opened.close(&renewed);
            // What cannot be opened again is reported by the next request that needs it.
            let _ = self.opened.complete(&self.config);
            return Err(error);
        }
        (self.config, self.is_configured) = (next, true);
        Ok(())
    }
}

impl Setting {
    /// Returns the part whose host files it names.
    fn apply(self, config: &mut VmConfig) -> Result<Part> {
        let mut part = Part::Nothing;
        match self {
            Self::BootSource(source) => {
                ensure!(source.has_kernel(), "kernel_image_path is empty");
                (config.boot_source, part) = (source, Part::BootFiles);
            }
            Self::Machine(machine) => config.machine_config = machine,
            Self::MachineUpdate(update) => {
                config.machine_config = update.apply(&config.machine_config);
            }
            Self::Drive(drive) => {
                part = Part::Drive(drive.drive_id.clone());
                put(&mut config.drives, drive, |drive| &drive.drive_id);
            }
            Self::Interface(interface) => {
                part = Part::Interface(interface.iface_id.clone());
                put(&mut config.network_interfaces, interface, |it| &it.iface_id);
            }
            Self::Vsock(vsock) => (config.vsock, part) = (Some(vsock), Part::Vsock),
            Self::Balloon(balloon) => config.balloon = Some(balloon),
            Self::Entropy(entropy) => config.entropy = Some(entropy),
            Self::Nested(nested) => (config.nested, part) = (nested, Part::Stats),
        }
        Ok(part)
    }
}

fn put<T>(list: &mut Vec<T>, new: T, id: fn(&T) -> &String) {
    match list.iter_mut().find(|old| id(old) == id(&new)) {
        Some(old) => *old = new,
        None => list.push(new),
    }
}
