//! Firecracker's configuration file, plus the `nested` key. These types open nothing.

pub(crate) mod capabilities;
mod cpu_features;
mod cpu_template;
mod devices;
mod file;
mod json;
mod mmds;
mod retired;
mod validate;
mod vm;

pub(crate) use cpu_template::CpuConfig;
#[cfg(target_arch = "aarch64")]
pub(crate) use cpu_template::{CpuTemplate, feature};
pub use devices::{
    Balloon, BorrowedDevice, CacheType, Drive, Folder, ImageType, NetworkInterface, Vsock,
};
pub(crate) use devices::{Entropy, IoEngine, MAX_TAG_BYTES, RateLimiter, TokenBucket, parse_mac};
pub use json::nearest;
pub(crate) use json::{Json, null_as_default};
pub(crate) use mmds::{MmdsConfig, MmdsVersion};
pub use nestvm_stats::MAX_VCPUS;
pub use validate::MAX_DELAY_US;
pub use vm::{BootSource, HugePages, MachineConfig, Nested, VmConfig};
pub(crate) use vm::{Logger, Metrics};
