//! Where results go: standard output, or a file that is whole or absent.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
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
        file.staging().with_context(|| file.cannot_write())?;
        Ok(file)
    }

    pub fn write(&self, contents: &str) -> Result<()> {
        let write = || match self.staging()? {
            None => fs::write(&self.0, contents),
            Some(mut staging) => {
                staging.write_all(contents.as_bytes())?;
                staging.as_file().sync_all()?;
                staging.persist(&self.0).map(drop).map_err(io::Error::from)
            }
        };
        write().with_context(|| self.cannot_write())
    }

    /// Whether it is a device or a pipe, which must not be replaced.
    pub fn is_stream(&self) -> bool {
        self.0.metadata().is_ok_and(|existing| !existing.is_file())
    }

    fn staging(&self) -> io::Result<Option<NamedTempFile>> {
        if self.is_stream() {
            return Ok(None);
        }
        tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(self.0.parent().unwrap_or(&self.0))
            .map(Some)
    }

    fn cannot_write(&self) -> String {
        format!("cannot write {}", self.0.display())
    }
}
