//! Values that read the same on the command line and in a stack file.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use nestvm_images::{KernelSpec, PageSize, Release};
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

/// A whole number times the scale of its unit, whose letter may be followed by `B` or `iB`.
pub fn size(text: &str, scales: &[(&str, u32)]) -> Option<u32> {
    let text = text.trim().to_ascii_lowercase();
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit = match &text[digits.len()..] {
        unit @ ("kb" | "kib" | "mb" | "mib" | "gb" | "gib") => &unit[..1],
        unit => unit,
    };
    let (_, scale) = scales.iter().find(|(name, _)| *name == unit)?;
    Some(digits.trim().parse::<u32>().ok()?.saturating_mul(*scale))
}

/// A size in MiB, rounded up to whole huge pages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Memory(pub u32);

impl FromStr for Memory {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mib = size(text, &[("", 1), ("m", 1), ("g", 1024)]);
        match mib.ok_or("write a whole size such as 512, 512M or 2G")? {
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
    /// Built by nestvm. A hypervisor gets larger pages if the level above has them.
    Built {
        spec: KernelSpec,
        pages: PageSize,
    },
    /// As Debian ships it.
    Debian,
    Image(PathBuf),
}

const STOCK_SUFFIX: &str = "-stock";

impl Kernel {
    /// With nestvm's series, or stock.
    pub fn built(release: Release, series: bool, pages: PageSize) -> Self {
        let spec = KernelSpec {
            release,
            series,
            ..Default::default()
        };
        Self::Built { spec, pages }
    }
}

impl Default for Kernel {
    fn default() -> Self {
        Self::built(Release::default(), true, PageSize::default())
    }
}

impl FromStr for Kernel {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut sizes = PageSize::ALL.into_iter().rev();
        let (name, pages) = sizes
            .find_map(|pages| Some((text.strip_suffix(pages.suffix())?, pages)))
            .unwrap_or_default();
        let stock = name.strip_suffix(STOCK_SUFFIX);
        Ok(match stock.unwrap_or(name).parse() {
            Ok(release) => Self::built(release, stock.is_none(), pages),
            Err(_) if text == "debian" => Self::Debian,
            Err(_) => Self::Image(text.into()),
        })
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Built { spec, pages } => {
                let stock = if spec.series { "" } else { STOCK_SUFFIX };
                write!(out, "{}{stock}{}", spec.release, pages.suffix())
            }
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
    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Nestvm | Self::Qemu => None,
            Self::Firecracker(path) | Self::CloudHypervisor(path) => Some(path),
        }
    }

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
            ("6.18-64k", true),
            ("7.3-stock-16k", true),
            ("7.3-32k", false),
            ("./7.3", false),
            ("my-stock", false),
        ] {
            let kernel: Kernel = text.parse().unwrap();
            assert_eq!(matches!(kernel, Kernel::Built { .. }), built, "{text}");
            assert_eq!(kernel.to_string(), text);
        }
    }
}
