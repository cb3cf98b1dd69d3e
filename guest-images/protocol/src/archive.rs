//! Copies a file or a directory tree between levels.

use std::cell::Cell;
use std::fs;
use std::io::{self, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use crate::CopyTarget;

/// The name of the copied item inside an archive, so that the sender never chooses a path.
const ITEM: &str = "item";

/// Files under /proc and /sys misstate their size, so small files are read before they are sized.
const SMALL_FILE_BYTES: u64 = 64 << 10;

/// Room for long names, and for the map of a sparse file with some 300,000 pieces.
const MAX_HEADER_BYTES: usize = 8 << 20;

/// Removing a tree takes an open file for each level.
const MAX_DEPTH: usize = 256;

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
    let root = staging.path().canonicalize()?;
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut archive = tar::Archive::new(Rationed(&mut input, &allowance));
    for entry in archive.entries()? {
        allowance.set(usize::MAX);
        unpack_entry(entry?, &root)?;
        allowance.set(MAX_HEADER_BYTES);
    }
    io::copy(&mut input, &mut io::sink())?;
    let item = root.join(ITEM);
    if item.is_symlink() {
        // `pack` never sends one, and the next copy to this path would follow it.
        return Err(io::Error::other("the copy is a link"));
    }
    merge(
        &item,
        destination,
        &|from, to| match to.symlink_metadata() {
            Ok(old) if old.is_dir() || is_directory(from) => Err(io::Error::other(format!(
                "{} and its copy are not both directories; move it away",
                to.display().to_string().escape_debug()
            ))),
            _ => Ok(()),
        },
    )?;
    merge(&item, destination, &|from, to| fs::rename(from, to))
}

/// Fails once its allowance is spent. `tar` keeps an entry's headers in memory, however long.
struct Rationed<'a, R>(R, &'a Cell<usize>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(count);
        self.1
            .set(left.ok_or_else(|| io::Error::other("a file's description is over 8 MiB"))?);
        Ok(count)
    }
}

/// Takes only what `pack` sends: files, links and directories, each after its parent.
fn unpack_entry(mut entry: tar::Entry<impl Read>, root: &Path) -> io::Result<()> {
    use tar::EntryType::{Directory, GNUSparse, Regular, Symlink};
    let name = entry.path()?;
    if name.iter().count() > MAX_DEPTH {
        return Err(io::Error::other(format!(
            "the tree is over {MAX_DEPTH} levels deep"
        )));
    }
    let path: PathBuf = root.iter().chain(&*name).collect();
    let is_plain = name.starts_with(ITEM)
        && name
            .components()
            .all(|part| matches!(part, Component::Normal(_)))
        && matches!(
            entry.header().entry_type(),
            Directory | GNUSparse | Regular | Symlink
        );
    let parent = path.parent().unwrap_or(root);
    if !is_plain || parent.canonicalize()? != parent {
        return Err(io::Error::other(
            "the archive has an entry that no copy would",
        ));
    }
    let unpacked = entry.unpack(&path);
    if is_directory(&path) {
        // Without full access to its directories, an ordinary user can neither fill nor remove a tree.
        let mode = path.metadata()?.permissions().mode();
        fs::set_permissions(&path, fs::Permissions::from_mode(mode | 0o700))?;
    }
    unpacked.map(drop)
}

fn is_directory(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_dir())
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

/// Calls `place` for each part of `from` that has no directory in `to` to be merged with. Never
/// follows a link.
fn merge(from: &Path, to: &Path, place: &dyn Fn(&Path, &Path) -> io::Result<()>) -> io::Result<()> {
    if !is_directory(from) || !is_directory(to) {
        return place(from, to);
    }
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        merge(&entry.path(), &to.join(entry.file_name()), place)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, symlink};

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
    fn long_names_and_holes_arrive() {
        let root = tempfile::tempdir().unwrap();
        let name = Path::new(&"é".repeat(100)).join("n".repeat(255));
        let [source, copied] = ["tree", "copy"].map(|tree| root.path().join(tree).join(&name));
        fs::create_dir_all(source.parent().unwrap()).unwrap();
        let file = fs::File::create(&source).unwrap();
        file.write_all_at(&vec![1; 9 << 20], 1 << 20).unwrap();
        copy(&root.path().join("tree"), root.path().join("copy"));
        assert!(fs::read(copied).unwrap() == fs::read(source).unwrap());
    }

    #[test]
    fn a_clash_of_file_and_directory_changes_nothing() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        fs::create_dir_all(at("old/m")).unwrap();
        fs::create_dir(at("new")).unwrap();
        for name in 'a'..='z' {
            fs::write(at(&format!("new/{name}")), "").unwrap();
        }
        let mut bytes = Vec::new();
        pack(&at("new"), &mut bytes).unwrap();
        let error = unpack(&bytes[..], &at("old")).unwrap_err();
        assert!(error.to_string().contains("old/m and its copy"), "{error}");
        assert_eq!(fs::read_dir(at("old")).unwrap().count(), 1);
    }

    fn header(kind: tar::EntryType) -> tar::Header {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(0);
        header.set_mode(0o644);
        header
    }

    #[test]
    fn endless_names_and_bottomless_trees_are_refused() {
        let root = tempfile::tempdir().unwrap();
        let refusal = |input: &mut dyn Read| unpack(input, &root.path().join("out")).unwrap_err();
        let mut name = header(tar::EntryType::GNULongName);
        name.set_size(1 << 40);
        name.set_cksum();
        let error = refusal(&mut name.as_bytes().chain(io::repeat(b'a')));
        assert!(error.to_string().contains("over 8 MiB"), "{error}");

        let mut archive = tar::Builder::new(Vec::new());
        for depth in 0..=MAX_DEPTH {
            let name = format!("item{}", "/d".repeat(depth));
            let mut directory = header(tar::EntryType::Directory);
            archive
                .append_data(&mut directory, name, io::empty())
                .unwrap();
        }
        let error = refusal(&mut &archive.into_inner().unwrap()[..]);
        assert!(error.to_string().contains("levels deep"), "{error}");
        assert_eq!(fs::read_dir(&root).unwrap().count(), 0);
    }

    #[test]
    fn an_archive_cannot_write_through_a_link() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        fs::create_dir(at("outside")).unwrap();
        let archive = |link: bool| {
            let mut archive = tar::Builder::new(Vec::new());
            let mut add_directory = |name| {
                let mut directory = header(tar::EntryType::Directory);
                archive
                    .append_data(&mut directory, name, io::empty())
                    .unwrap();
            };
            add_directory("item");
            if !link {
                add_directory("item/link");
            } else {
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
