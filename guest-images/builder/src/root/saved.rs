//! The image that `nestvm commit` writes: a tar archive of a stack's two disks, which are sparse.
//!
//! It is made and unpacked without a guest, and without a look at any file on those disks.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use fs_err::File;
use rustix::fs::SeekFrom::{Data, Hole};
use rustix::io::Errno;
use serde_json::{Value, json};

use super::disk::RootDisk;
use super::ext4::{CHANGES, DISK};
use super::used_blocks::{self, BLOCK_BYTES};

/// The first member, by which the archive is known.
pub(super) const MANIFEST: &str = "nestvm-image.json";
const FORMAT: u64 = 1;
const MAX_MANIFEST_BYTES: u64 = 4 << 20;

/// Copies a disk of changes to the empty file `copy`, but for what deleted files have left on it.
/// Nothing may write to it meanwhile. An error of `check` ends the work.
pub fn snapshot_changes(
    mut changes: &std::fs::File,
    mut copy: &std::fs::File,
    check: impl Fn() -> Result<()>,
) -> Result<()> {
    const STRIDE_BYTES: u64 = 64 << 20;
    let disk = changes.metadata()?;
    ensure!(
        rustix::fs::seek(changes, Hole(0))? < disk.len() || disk.blocks() * 512 >= disk.len(),
        "this file system does not tell where a file has holes, as NFS before 4.2 does not; \
         move the stack to another, and set NESTVM_STATE"
    );
    copy.set_len(disk.len())?;
    for blocks in used_blocks::of(changes).context("the disk of changes is not sound")? {
        let [mut next, end] = [blocks.start, blocks.end].map(|it| it * BLOCK_BYTES as u64);
        while let Some(start) = next_data(changes, next)?.filter(|start| *start < end) {
            check()?;
            next = (rustix::fs::seek(changes, Hole(start))?).min(end.min(start + STRIDE_BYTES));
            changes.seek(SeekFrom::Start(start))?;
            copy.seek(SeekFrom::Start(start))?;
            io::copy(&mut changes.take(next - start), &mut copy)?;
        }
    }
    Ok(())
}

fn next_data(file: &std::fs::File, from: u64) -> io::Result<Option<u64>> {
    match rustix::fs::seek(file, Data(from)) {
        Err(Errno::NXIO) => Ok(None),
        found => Ok(Some(found?)),
    }
}

/// Writes the image that has the settings of `root`, and `changes` over `disk`.
pub fn write_saved_image(
    root: &RootDisk,
    disk: &mut std::fs::File,
    changes: &mut std::fs::File,
    out: &mut dyn Write,
) -> io::Result<()> {
    let manifest = serde_json::to_vec_pretty(&json!({"format": FORMAT, "settings": root}))?;
    let mut header = tar::Header::new_gnu();
    header.set_size(manifest.len() as u64);
    header.set_mode(0o644);
    let mut archive = tar::Builder::new(out);
    archive.mode(tar::HeaderMode::Deterministic);
    archive.append_data(&mut header, MANIFEST, &*manifest)?;
    for (name, file) in [(DISK, disk), (CHANGES, changes)] {
        file.rewind()?;
        archive.append_file(name, file)?;
    }
    archive.finish()
}

/// Puts both disks into `dir`.
pub(super) fn unpack(archive: &Path, dir: &Path) -> Result<RootDisk> {
    let mut archive = tar::Archive::new(File::open(archive)?);
    let mut members = archive.entries_with_seek()?;
    let mut next = |name: &str| {
        let member = members.next().transpose()?.filter(|member| {
            let kind = member.header().entry_type();
            member.path_bytes() == name.as_bytes() && (kind.is_file() || kind.is_gnu_sparse())
        });
        member.with_context(|| format!("it lacks {name}; commit the stack again"))
    };
    let settings = read_manifest(next(MANIFEST)?.take(MAX_MANIFEST_BYTES))?;
    for name in [DISK, CHANGES] {
        next(name)?.unpack(dir.join(name))?;
    }
    Ok(settings)
}

fn read_manifest(text: impl Read) -> Result<RootDisk> {
    let damaged = || format!("its {MANIFEST} is damaged");
    let mut manifest: Value = serde_json::from_reader(text).with_context(damaged)?;
    ensure!(
        manifest["format"] == FORMAT,
        "it has format {}, and this nestvm reads {FORMAT}; upgrade nestvm",
        manifest["format"]
    );
    serde_json::from_value(manifest["settings"].take()).with_context(damaged)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::FileExt;
    use std::path::PathBuf;
    use std::process::Command;

    use super::*;
    use crate::root::ext4::format;

    const SAMPLE: &str = include_str!("../../../../tests/samples/saved-image-format-1.json");

    fn e2fsprogs(here: &Path, script: &str) -> String {
        let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
        let mut shell = Command::new("sh");
        let done = shell.args(["-ec", &script]).current_dir(here).output();
        let done = done.unwrap();
        assert!(done.status.success(), "{done:?}");
        String::from_utf8(done.stdout).unwrap()
    }

    /// The blocks of a deleted file are partly free, and partly reserved for another.
    fn used_disk(here: &Path) -> PathBuf {
        format(&here.join("used"), 8 << 20, &[]).unwrap();
        e2fsprogs(
            here,
            "yes secret | head -c 81920 >secret; echo word >word; : >empty
             printf '%s\n' 'write word word' 'write secret secret' 'rm secret' \
                 'write empty reserved' 'fallocate reserved 0 9' | debugfs -w -f - used",
        );
        here.join("used")
    }

    fn snapshot(disk: &Path) -> Result<fs::File> {
        let copy = tempfile::tempfile()?;
        snapshot_changes(&fs::File::open(disk)?, &copy, || Ok(())).map(|()| copy)
    }

    #[test]
    fn an_image_has_the_files_and_nothing_of_deleted_ones() {
        let here = tempfile::tempdir().unwrap();
        let (used, image) = (used_disk(here.path()), here.path().join("image"));
        let has_secret =
            |path| String::from_utf8_lossy(&fs::read(path).unwrap()).contains("secret\n");
        assert!(has_secret(&used));

        let root = read_manifest(SAMPLE.as_bytes()).unwrap();
        let mut base = fs::File::open(here.path().join("word")).unwrap();
        let mut out = fs::File::create(&image).unwrap();
        write_saved_image(&root, &mut base, &mut snapshot(&used).unwrap(), &mut out).unwrap();
        assert!(!has_secret(&image));

        assert_eq!(unpack(&image, here.path()).unwrap(), root);
        let script = "e2fsck -fn changes.img >&2; debugfs -R 'cat word' changes.img; cat disk.img";
        assert_eq!(e2fsprogs(here.path(), script), "word\nword\n");
        out.set_len(out.metadata().unwrap().len() - 8192).unwrap();
        assert!(unpack(&image, here.path()).is_err());
    }

    #[test]
    fn a_damaged_disk_gives_a_copy_or_an_error() {
        let here = tempfile::tempdir().unwrap();
        let used = used_disk(here.path());
        let disk = fs::File::options().read(true).write(true).open(&used);
        let (disk, bytes) = (disk.unwrap(), fs::read(&used).unwrap());
        // The superblock, the group's descriptor, and each root of extents.
        let roots =
            (bytes.chunks(256).enumerate()).filter(|(_, it)| it[0x28..0x2a] == [0x0a, 0xf3]);
        let roots = roots.flat_map(|(index, _)| (0x28..0x40).map(move |at| index * 256 + at));
        let mut refusals = 0;
        for at in (1024..1024 + 0x64).chain(4096..4096 + 20).chain(roots) {
            disk.write_all_at(&[!bytes[at]], at as u64).unwrap();
            refusals += usize::from(used_blocks::of(&disk).is_err());
            disk.write_all_at(&bytes[at..=at], at as u64).unwrap();
        }
        assert!(refusals > 20, "{refusals}");
    }

    #[test]
    fn format_1_is_read_whole_and_a_later_one_is_refused() {
        let stored: Value = serde_json::from_str(SAMPLE).unwrap();
        let read = read_manifest(SAMPLE.as_bytes()).unwrap();
        assert_eq!(serde_json::to_value(read).unwrap(), stored["settings"]);
        let error = read_manifest(&br#"{"format": 2}"#[..]).unwrap_err();
        assert!(error.to_string().contains("upgrade nestvm"), "{error}");
    }
}
