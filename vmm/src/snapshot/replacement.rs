//! Files that appear complete or not at all.

use std::fs::{self, File};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// The file that a write to `path` would change or create.
pub fn resolve(path: &Path) -> Result<PathBuf> {
    if let Ok(existing) = path.canonicalize() {
        ensure!(existing.is_file(), "not a regular file");
        return Ok(existing);
    }
    let path = path::absolute(path)?;
    let (directory, name) = path
        .parent()
        .zip(path.file_name())
        .context("no file name")?;
    let directory = directory.canonicalize().context("its directory")?;
    Ok(directory.join(name))
}

/// A new file beside the one that it is to replace. It is removed if dropped before [`commit`].
pub struct Replacement {
    file: File,
    target: PathBuf,
    /// Always the same for one target, so that the next attempt clears what a kill left.
    partial: PathBuf,
    keep: bool,
    /// Freeing a large file is slow, and must not happen between two renames.
    old: Option<File>,
}

impl Replacement {
    /// `target` comes from [`resolve`].
    pub fn create(target: &Path) -> Result<Self> {
        let partial = target.with_added_extension("nestvm-partial");
        // Usually there is none. If one stays, creating says so.
        let _ = fs::remove_file(&partial);
        let this = Self {
            file: File::create_new(&partial)
                .with_context(|| format!("cannot create {}", partial.display()))?,
            target: target.into(),
            partial,
            keep: false,
            old: File::open(target).ok(),
        };
        if let Some(old) = &this.old {
            this.file.set_permissions(old.metadata()?.permissions())?;
        }
        Ok(this)
    }

    pub fn target(&self) -> &Path {
        &self.target
    }

    /// Returns when what `write` wrote is on storage.
    pub fn fill<T>(&mut self, write: impl FnOnce(&File) -> Result<T>) -> Result<T> {
        let result = write(&self.file)?;
        self.file.sync_all()?;
        Ok(result)
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        if !self.keep {
            // The error that led here says more than this one could.
            let _ = fs::remove_file(&self.partial);
        }
    }
}

/// Puts filled files in place. Once one is, the others are kept even if they cannot follow.
pub fn commit(files: &mut [Replacement]) -> Result<()> {
    for index in 0..files.len() {
        let (from, to) = (&files[index].partial, &files[index].target);
        fs::rename(from, to)
            .with_context(|| format!("cannot rename {} to {}", from.display(), to.display()))?;
        files.iter_mut().for_each(|file| file.keep = true);
    }
    for directory in files.iter().filter_map(|file| file.target.parent()) {
        File::open(directory)
            .and_then(|directory| directory.sync_all())
            .with_context(|| format!("cannot flush {}", directory.display()))?;
    }
    Ok(())
}
