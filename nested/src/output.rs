//! Where results go: standard output, or a file that is whole or absent.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigSet, SigmaskHow};
use tempfile::NamedTempFile;

use crate::stop::Stop;

pub fn print(bytes: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout
        .write_all(bytes.as_ref())
        .and_then(|()| stdout.flush())
    {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Stop::OutputClosed.into()),
        outcome => outcome.context("cannot write to standard output"),
    }
}

pub fn json(value: &impl serde::Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(value)? + "\n")
}

pub struct OutputFile(PathBuf);

impl OutputFile {
    /// Fails now, rather than after the work, if `path` cannot be written.
    pub fn new(path: &Path) -> Result<Self> {
        ensure!(
            !path.is_dir(),
            "{} is a directory; name a file",
            path.display()
        );
        let file = Self(path.canonicalize().or_else(|_| std::path::absolute(path))?);
        if !file.is_stream() {
            undisturbed(|| file.staging().map(drop)).with_context(|| file.cannot_write())?;
        }
        Ok(file)
    }

    pub fn write(&self, contents: &str) -> Result<()> {
        let replace = || {
            let mut staging = self.staging()?;
            staging.write_all(contents.as_bytes())?;
            staging.as_file().sync_all()?;
            staging.persist(&self.0).map(drop).map_err(io::Error::from)
        };
        let outcome = match self.is_stream() {
            true => fs::write(&self.0, contents),
            false => undisturbed(replace),
        };
        outcome.with_context(|| self.cannot_write())
    }

    /// Whether it is a device or a pipe, which must not be replaced.
    pub fn is_stream(&self) -> bool {
        self.0.metadata().is_ok_and(|existing| !existing.is_file())
    }

    fn staging(&self) -> io::Result<NamedTempFile> {
        tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(self.0.parent().unwrap_or(&self.0))
    }

    fn cannot_write(&self) -> String {
        format!("cannot write {}", self.0.display())
    }
}

/// Holds signals back, so that none ends the process while it has a staging file.
fn undisturbed(work: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let blocked_before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let outcome = work();
    blocked_before.thread_set_mask()?;
    outcome
}
