//! Values that read the same on the command line and in a stack file.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use nestvm_images::Release;
use nestvm_protocol::SveLength;
use nestvm_vmm::config::MAX_VCPUS;

/// Each level costs about ten times the last, so this is far past what can boot.
pub const MAX_DEPTH: usize = 8;

const MIN_MEMORY_MIB: u32 = 96;
const MAX_MEMORY_MIB: u32 = 1 << 19;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Depth(pub usize);

impl FromStr for Depth {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let depth = text.trim().parse().ok().filter(|depth| *depth <= MAX_DEPTH);
        depth
            .map(Self)
            .ok_or(format!("use a level from 0 to {MAX_DEPTH}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Vcpus(pub u8);

impl FromStr for Vcpus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let in_range = |count: &u8| (1..=MAX_VCPUS).contains(&u32::from(*count));
        let count = text.trim().parse().ok().filter(in_range);
        count
            .map(Self)
            .ok_or(format!("use from 1 to {MAX_VCPUS} vCPUs"))
    }
}

/// A size in MiB, rounded up to whole huge pages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Memory(pub u32);

impl FromStr for Memory {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_ascii_lowercase();
        let (digits, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let scale = match unit {
            "" | "m" | "mb" | "mib" => Some(1),
            "g" | "gb" | "gib" => Some(1024),
            _ => None,
        };
        let (Ok(number), Some(scale)) = (digits.trim().parse::<u32>(), scale) else {
            return Err("write a whole size such as 512, 512M or 2G".into());
        };
        match number.saturating_mul(scale) {
            mib @ MIN_MEMORY_MIB..=MAX_MEMORY_MIB => Ok(Self(mib.next_multiple_of(2))),
            _ => Err(format!(
                "use from {MIN_MEMORY_MIB}M to {}G; a plain number counts MiB",
                MAX_MEMORY_MIB / 1024
            )),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SveVl(pub SveLength);

impl FromStr for SveVl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text.trim(), text.trim().parse()) {
            ("off", _) => Ok(Self(SveLength::Off)),
            (_, Ok(bits @ (128 | 256 | 512 | 1024 | 2048))) => Ok(Self(SveLength::Bits(bits))),
            _ => Err("use 128, 256, 512, 1024 or 2048 bits, or off".into()),
        }
    }
}

impl fmt::Display for SveVl {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            SveLength::Off => out.write_str("no SVE"),
            SveLength::Bits(bits) => write!(out, "SVE {bits}"),
            SveLength::Longest | SveLength::Half => out.write_str("SVE"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timeout(pub Duration);

impl FromStr for Timeout {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let seconds = text.trim().parse().ok().filter(|seconds| *seconds > 0.0);
        seconds
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
            .map(Self)
            .ok_or("use a number of seconds above 0".into())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kernel {
    /// Built by nestvm, with its series or without.
    Built {
        release: Release,
        series: bool,
    },
    /// As Debian ships it.
    Debian,
    Image(PathBuf),
}

const STOCK_SUFFIX: &str = "-stock";

impl Default for Kernel {
    fn default() -> Self {
        Self::Built {
            release: Release::default(),
            series: true,
        }
    }
}

impl FromStr for Kernel {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let stock = text.strip_suffix(STOCK_SUFFIX);
        Ok(match stock.unwrap_or(text).parse() {
            Ok(release) => Self::Built {
                release,
                series: stock.is_none(),
            },
            Err(_) if text == "debian" => Self::Debian,
            Err(_) => Self::Image(text.into()),
        })
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Built {
                release,
                series: true,
            } => write!(out, "{release}"),
            Self::Built { release, .. } => write!(out, "{release}{STOCK_SUFFIX}"),
            Self::Debian => out.write_str("debian"),
            Self::Image(path) => path.display().fmt(out),
        }
    }
}

/// The EL2 that a guest is given.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum El2 {
    /// With the virtualization host extensions, so its guests can be hypervisors too
    Vhe,
    /// Without them, for guests at EL1 only
    E2h0,
}

/// The program that runs a level.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Vmm {
    #[default]
    Nestvm,
    /// Debian's arm64 build.
    Qemu,
    Firecracker(PathBuf),
    CloudHypervisor(PathBuf),
}

impl Vmm {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Nestvm => "nestvm",
            Self::Qemu => "qemu",
            Self::Firecracker(_) => "firecracker",
            Self::CloudHypervisor(_) => "cloud-hypervisor",
        }
    }

    /// The binary, if the user names it.
    pub fn path_mut(&mut self) -> Option<&mut PathBuf> {
        match self {
            Self::Nestvm | Self::Qemu => None,
            Self::Firecracker(path) | Self::CloudHypervisor(path) => Some(path),
        }
    }
}

impl FromStr for Vmm {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, path) = text.split_once('=').unwrap_or((text, ""));
        // No shell expands a tilde in the middle of a word.
        let home = path.strip_prefix("~/").zip(std::env::home_dir());
        let full_path = home.map_or(path.into(), |(rest, home)| home.join(rest));
        match (name.trim(), path.is_empty()) {
            ("nestvm", true) => Ok(Self::Nestvm),
            ("qemu", true) => Ok(Self::Qemu),
            ("firecracker", false) => Ok(Self::Firecracker(full_path)),
            ("cloud-hypervisor", false) => Ok(Self::CloudHypervisor(full_path)),
            _ => Err("use nestvm, qemu, firecracker=PATH or cloud-hypervisor=PATH".into()),
        }
    }
}

/// The name by which users know a value.
pub fn name(value: &impl clap::ValueEnum) -> String {
    let value = value.to_possible_value().expect("no value is hidden");
    value.get_name().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_write_them() {
        for text in ["2048", "2048M", "2G", "2g", "2 GiB", " 2047 "] {
            assert_eq!(text.parse(), Ok(Memory(2048)), "{text}");
        }
        for text in ["", "2", "1.5G", "2T", "-512", "4194304G", "2,048"] {
            assert!(text.parse::<Memory>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_kernel_is_a_release_or_else_a_path() {
        for (text, built) in [
            ("7.3", true),
            ("7.3-stock", true),
            ("./7.3", false),
            ("my-stock", false),
        ] {
            let kernel: Kernel = text.parse().unwrap();
            assert_eq!(matches!(kernel, Kernel::Built { .. }), built, "{text}");
            assert_eq!(kernel.to_string(), text);
        }
    }
}
