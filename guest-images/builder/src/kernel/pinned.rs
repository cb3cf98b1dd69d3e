//! Fetches and verifies a pinned source.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::tarball;
use crate::cache::Lock;
use crate::progress::{self, Progress};
use crate::release::Pin;
use crate::{debian, digest, files, tool};

const KERNEL_ORG: &str = "https://cdn.kernel.org/pub/linux/kernel";

/// The places that a pinned source can come from, in order of preference.
pub(super) struct Origins {
    pub(super) debian_mirror: Option<String>,
    pub(super) upstream: String,
}

impl Origins {
    pub(super) fn of_this_machine() -> Self {
        Self {
            debian_mirror: debian::mirror(),
            upstream: KERNEL_ORG.to_owned(),
        }
    }

    /// Creates `linux` with exactly the pinned files, or fails before any of them has been run.
    pub(super) fn fetch(&self, pin: &Pin, linux: &Path, lock: &Lock) -> Result<()> {
        let version = pin.version;
        let downloads = linux.with_file_name("downloads");
        files::empty_dir(&downloads)?;
        let tarball = self.download(pin, &downloads, lock).with_context(|| {
            format!(
                "cannot fetch the source (`nestvm images build --kernel-source` takes a \
                 linux-{version}.tar.xz, and --kernel the Image that it prints)"
            )
        })?;
        tarball::unpack(&tarball, linux, lock)?;
        files::remove(&downloads)?;

        let _progress = Progress::start(format!("Verifying Linux {version}"));
        let found = digest::of_files(linux, &files::list(linux, |_| true)?)?;
        ensure_pinned("the unpacked source", &found, pin.files_digest)
    }

    fn download(&self, pin: &Pin, dir: &Path, lock: &Lock) -> Result<PathBuf> {
        let version = pin.version;
        if let Some(mirror) = &self.debian_mirror {
            match debian::fetch_source(dir, lock, mirror, "linux", pin.debian_version) {
                Ok(true) => {
                    let tarball = dir.join(format!("linux_{version}.orig.tar.xz"));
                    let found = digest::of_file(&tarball)?;
                    ensure_pinned("Debian's tarball", &found, pin.debian_sha256)?;
                    return Ok(tarball);
                }
                Ok(false) => {
                    progress::note(format_args!("Debian no longer carries Linux {version}"))
                }
                Err(error) => progress::note(format_args!("The Debian mirror failed: {error:#}")),
            }
        }

        let major = version.split('.').next().unwrap_or_default();
        let name = format!("linux-{version}.tar.xz");
        let url = format!("{}/v{major}.x/{name}", self.upstream);
        let _progress = Progress::start(format!("Fetching {url}"));
        let mut curl = lock.command("curl")?;
        curl.current_dir(dir)
            .args(["--fail", "--location", "--silent", "--show-error"])
            .args(["--retry", "3", "--connect-timeout", "30"])
            .args(["--speed-limit", "1000", "--speed-time", "60"])
            .args(["--output", &name, &url]);
        tool::run(curl).with_context(|| format!("cannot download {url}"))?;
        Ok(dir.join(name))
    }
}

fn ensure_pinned(what: &str, found: &str, pinned: &str) -> Result<()> {
    ensure!(
        found == pinned,
        "{what} has the digest {found}, not the pinned {pinned}, and was discarded. Try again, or \
         give --kernel-source a copy that you trust"
    );
    Ok(())
}
