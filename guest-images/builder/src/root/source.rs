//! What the value of `--image` names.

use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::debian::DebianWith;

/// A name that ends so is a mistyped path, and is sent to no registry.
const FILE_EXTENSIONS: [&str; 11] = [
    "bz2", "ext4", "gz", "img", "oci", "qcow2", "raw", "tar", "tgz", "xz", "zst",
];

/// `debian`, a file, a directory or a registry's image.
#[derive(Clone, Debug)]
pub struct RootSource {
    pub(super) origin: Origin,
    given: String,
}

/// Paths are absolute. A tag picks one of the images in a layout or an archive.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Origin {
    Debian,
    Packages(DebianWith),
    Registry(String),
    File(PathBuf, Option<String>),
    Directory(PathBuf, Option<String>),
}

impl RootSource {
    /// This reads no image, and asks no registry.
    pub fn parse(argument: &OsStr) -> Result<Self> {
        let given = argument.to_string_lossy().into_owned();
        let origin = origin(Path::new(argument), &given);
        let origin = origin.with_context(|| format!("cannot use the image {given}"))?;
        Ok(Self { origin, given })
    }

    /// An image that is made for an application.
    pub fn debian_with(wanted: &DebianWith) -> Self {
        Self {
            origin: Origin::Packages(wanted.clone()),
            given: format!("Debian with {}", wanted.packages.join(", ")),
        }
    }

    /// The same for each way to write it, and from any directory.
    pub fn full_name(&self) -> String {
        match &self.origin {
            Origin::Debian | Origin::Packages(..) => self.given.clone(),
            Origin::Registry(reference) => format!("docker://{reference}"),
            Origin::File(path, tag) | Origin::Directory(path, tag) => {
                let tag = tag.as_ref().map(|tag| format!(":{tag}"));
                format!("{}{}", path.display(), tag.unwrap_or_default())
            }
        }
    }
}

impl fmt::Display for RootSource {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.given)
    }
}

pub(super) fn is_oci_layout(directory: &Path) -> bool {
    directory.join("oci-layout").is_file()
}

fn origin(path: &Path, text: &str) -> Result<Origin> {
    if text == "debian" {
        return Ok(Origin::Debian);
    }
    if let Some(reference) = text.strip_prefix("docker://") {
        return Ok(Origin::Registry(reference.into()));
    }
    if path.symlink_metadata().is_ok() {
        return local(path, None);
    }
    if let Some((start, tag)) = text.split_once(':')
        && (Path::new(start).is_file() || is_oci_layout(Path::new(start)))
    {
        return local(Path::new(start), Some(tag.into()));
    }
    let (first, rest) = text.split_once('/').unwrap_or((text, ""));
    let before_tag = Path::new(text.split(':').next().unwrap_or_default());
    let is_path = text.starts_with(['.', '/', '~'])
        || !rest.is_empty() && Path::new(first).exists()
        || (FILE_EXTENSIONS.iter()).any(|end| before_tag.extension() == Some(end.as_ref()));
    ensure!(!is_path, "there is no such file or directory");
    let names_registry = !rest.is_empty() && first.contains('.');
    if !names_registry && !text.contains(':') {
        bail!("there is no such file or directory; for a registry's image, write {text}:latest");
    }
    Ok(Origin::Registry(text.into()))
}

fn local(path: &Path, tag: Option<String>) -> Result<Origin> {
    let path = path.canonicalize()?;
    if path.is_dir() {
        return Ok(Origin::Directory(path, tag));
    }
    ensure!(
        path.is_file(),
        "it is not a file or a directory; a device goes to --rootfs"
    );
    Ok(Origin::File(path, tag))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn parse(text: &str) -> Result<Origin> {
        origin(Path::new(text), text)
    }

    #[test]
    fn only_a_name_with_a_tag_or_a_registry_leaves_the_machine() {
        for name in [
            "alpine:3",
            "localhost:5000/a",
            "registry.test/a/b",
            "a/b@sha256:00",
        ] {
            assert_eq!(parse(name).unwrap(), Origin::Registry(name.into()));
        }
        assert_eq!(parse("docker://a").unwrap(), Origin::Registry("a".into()));
        for typo in [
            "rootfs", "out/root", "./a:1", "src/x:1", "a.qcow2", "a.tar:1", "~/a", "",
        ] {
            let error = parse(typo).unwrap_err().to_string();
            assert!(error.contains("no such file"), "{typo}: {error}");
        }
    }

    #[test]
    fn a_tag_follows_a_layout_and_a_colon_may_be_part_of_a_name() {
        let dir = tempfile::tempdir().unwrap();
        let layout = dir.path().canonicalize().unwrap();
        fs::write(layout.join("oci-layout"), "").unwrap();
        fs::write(layout.join("a:b"), "").unwrap();
        let text = layout.display().to_string();
        let tagged = Origin::Directory(layout.clone(), Some("x:1".into()));
        assert_eq!(parse(&format!("{text}:x:1")).unwrap(), tagged);
        assert_eq!(
            parse(&format!("{text}/a:b")).unwrap(),
            Origin::File(layout.join("a:b"), None)
        );
    }
}
