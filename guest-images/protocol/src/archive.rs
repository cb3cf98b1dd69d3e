//! Copies a file or a directory tree between levels.

use std::fs;
use std::io::{self, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::CopyTarget;

/// The name of the copied item inside an archive, so that the sender never chooses a path.
const ITEM: &str = "item";

/// Files under /proc and /sys misstate their size, so small files are read before they are sized.
const SMALL_FILE_BYTES: u64 = 64 << 10;

/// Archives `source`, following it if it is a link. Links inside it stay links; sockets, pipes and
/// devices, which have no contents, are left out.
pub fn pack(source: &Path, out: &mut dyn Write) -> io::Result<()> {
    check_source(source)?;
    let source = source.canonicalize()?;
    let mut archive = tar::Builder::new(out);
    archive.follow_symlinks(false);
    for entry in walkdir::WalkDir::new(&source) {
        let entry = entry?;
        let inside = entry
            .path()
            .strip_prefix(&source)
            .map_err(io::Error::other)?;
        let name: PathBuf = Path::new(ITEM).iter().chain(inside).collect();
        let metadata = entry.metadata()?;
        if metadata.is_file() && metadata.len() <= SMALL_FILE_BYTES {
            let mut contents = tempfile::spooled_tempfile(1 << 20);
            let mut header = tar::Header::new_gnu();
            header.set_metadata(&metadata);
            header.set_size(io::copy(&mut fs::File::open(entry.path())?, &mut contents)?);
            contents.rewind()?;
            archive.append_data(&mut header, name, contents)?;
        } else if metadata.is_file() || metadata.is_dir() || metadata.is_symlink() {
            archive.append_path_with_name(entry.path(), name)?;
        }
    }
    archive.finish()
}

/// Refuses what `pack` could not read, or would read for ever.
pub fn check_source(source: &Path) -> io::Result<()> {
    let kind = source.metadata()?.file_type();
    if !kind.is_file() && !kind.is_dir() {
        return Err(io::Error::other(
            "it is neither a file nor a directory; pass a stream through standard input or output",
        ));
    }
    fs::File::open(source).map(drop)
}

/// The path that a copy will have. Creates the directories that lead to it.
pub fn resolve(target: &CopyTarget) -> io::Result<PathBuf> {
    let into_directory = target.path.is_dir() || target.path.as_os_str().as_bytes().ends_with(b"/");
    let path = std::path::absolute(&target.path)?;
    let (directory, name) = match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) if !into_directory => (parent, name),
        _ => (path.as_path(), target.name.as_os_str()),
    };
    fs::create_dir_all(directory)?;
    Ok(directory.canonicalize()?.join(name))
}

/// Unpacks an untrusted archive as `destination`, and reads `input` to its end.
///
/// Nothing appears until the whole archive has arrived, and nothing outside `destination` changes.
pub fn unpack(mut input: impl Read, destination: &Path) -> io::Result<()> {
    let staging = staging_for(destination)?;
    let unpacked = tar::Archive::new(&mut input).unpack(staging.path());
    let opened = open_directories(staging.path());
    unpacked.and(opened)?;
    io::copy(&mut input, &mut io::sink())?;
    let item = staging.path().join(ITEM);
    if item.is_symlink() {
        // `pack` never sends one, and the next copy to this path would follow it.
        return Err(io::Error::other("the copy is a link"));
    }
    merge(&item, destination)
}

/// Without full access to its directories, an ordinary user can neither move nor remove a tree.
fn open_directories(directory: &Path) -> io::Result<()> {
    let mode = directory.metadata()?.permissions().mode();
    fs::set_permissions(directory, fs::Permissions::from_mode(mode | 0o700))?;
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            open_directories(&entry.path())?;
        }
    }
    Ok(())
}

/// A temporary directory from which files can be renamed to `destination`.
pub fn staging_for(destination: &Path) -> io::Result<tempfile::TempDir> {
    let beside = match destination.symlink_metadata() {
        Ok(existing) if existing.is_dir() => destination,
        _ => destination.parent().unwrap_or(destination),
    };
    tempfile::Builder::new()
        .prefix(".nestvm-copy-")
        .tempdir_in(beside)
}

/// Moves `from` to `to`, merging directories. Never follows a link.
fn merge(from: &Path, to: &Path) -> io::Result<()> {
    let is_directory = |path: &Path| path.symlink_metadata().is_ok_and(|found| found.is_dir());
    if !is_directory(from) || !is_directory(to) {
        return fs::rename(from, to);
    }
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        merge(&entry.path(), &to.join(entry.file_name()))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn copy(source: &Path, path: PathBuf) {
        let mut bytes = Vec::new();
        pack(source, &mut bytes).unwrap();
        let name = source.file_name().unwrap().into();
        unpack(&bytes[..], &resolve(&CopyTarget { path, name }).unwrap()).unwrap();
    }

    #[test]
    fn copies_land_where_cp_would_put_them() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        fs::create_dir(at("tree")).unwrap();
        fs::write(at("tree/tool"), "new").unwrap();
        fs::set_permissions(at("tree/tool"), fs::Permissions::from_mode(0o4755)).unwrap();
        fs::create_dir_all(at("old/tree")).unwrap();
        fs::write(at("old/tree/kept"), "kept").unwrap();

        copy(&at("tree/tool"), at("a/renamed"));
        copy(&at("tree/tool"), at("b/"));
        copy(&at("tree"), at("c"));
        copy(&at("tree"), at("old"));

        for path in ["a/renamed", "b/tool", "c/tool", "old/tree/tool"] {
            assert_eq!(fs::read_to_string(at(path)).unwrap(), "new");
            assert_eq!(at(path).metadata().unwrap().permissions().mode(), 0o100_755);
        }
        assert_eq!(fs::read_dir(at("old/tree")).unwrap().count(), 2);
    }

    #[test]
    fn a_file_that_misstates_its_size_arrives_whole() {
        let root = tempfile::tempdir().unwrap();
        for path in ["/proc/version", "/sys/devices/system/cpu/online"] {
            copy(Path::new(path), root.path().join("copy"));
            assert_eq!(
                fs::read(root.path().join("copy")).unwrap(),
                fs::read(path).unwrap()
            );
        }
    }

    #[test]
    fn sockets_are_left_out_and_directories_stay_removable() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        fs::create_dir_all(at("tree/locked")).unwrap();
        fs::set_permissions(at("tree/locked"), fs::Permissions::from_mode(0o555)).unwrap();
        std::os::unix::net::UnixListener::bind(at("tree/socket")).unwrap();
        symlink("nowhere", at("tree/link")).unwrap();

        copy(&at("tree"), at("copy"));
        assert_eq!(
            at("copy/locked").metadata().unwrap().permissions().mode(),
            0o40_755
        );
        assert_eq!(at("copy/link").read_link().unwrap(), Path::new("nowhere"));
        assert_eq!(fs::read_dir(at("copy")).unwrap().count(), 2);
    }

    #[test]
    fn an_archive_cannot_write_through_a_link() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        fs::create_dir(at("outside")).unwrap();
        let header = |kind| {
            let mut header = tar::Header::new_gnu();
            header.set_entry_type(kind);
            header.set_size(0);
            header.set_mode(0o644);
            header
        };
        let archive = |link: bool| {
            let mut archive = tar::Builder::new(Vec::new());
            if link {
                let mut link = header(tar::EntryType::Symlink);
                archive
                    .append_link(&mut link, "item/link", at("outside"))
                    .unwrap();
            }
            let mut file = header(tar::EntryType::Regular);
            archive
                .append_data(&mut file, "item/link/planted", io::empty())
                .unwrap();
            archive.into_inner().unwrap()
        };

        unpack(&archive(true)[..], &at("out")).unwrap_err();
        assert!(!at("out").exists());

        fs::create_dir(at("out")).unwrap();
        symlink(at("outside"), at("out/link")).unwrap();
        unpack(&archive(false)[..], &at("out")).unwrap_err();
        assert_eq!(fs::read_dir(at("outside")).unwrap().count(), 0);
    }
}
