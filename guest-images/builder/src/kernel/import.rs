//! Kernels that were built elsewhere, and the modules that they need to be a level.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nestvm_vmm::kernel_file::{KernelFile, MAX_LEN};

use super::pages::PageSize;
use super::release::Release;
use crate::base::digest::{self, Fields};
use crate::base::{files, tool};
use crate::cache::Cache;
use crate::debian::{Suite, arm64_packages};

/// A name that a kernel lacks is built in, or not needed by it.
const LEVEL_MODULES: [&str; 11] = [
    "virtio_pci",
    "virtio_mmio",
    "virtio_console",
    "virtio_blk",
    "virtio_net",
    "virtio_balloon",
    "vmw_vsock_virtio_transport",
    "tun",
    "vhost_net",
    "crc32c_generic",
    "ext4",
];

/// What an image, a share and systemd need besides.
const SYSTEM_MODULES: [&str; 4] = ["overlay", "fuse", "virtiofs", "autofs4"];

/// Which of a kernel's modules are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Modules {
    /// Those that any level needs.
    Level,
    /// Those for an image and a share too.
    System,
}

/// A kernel that is ready to boot at any level.
#[derive(Clone, Debug)]
pub struct Imported {
    /// A raw `Image`.
    pub image: PathBuf,
    /// As `uname -r` will print it, or empty if the kernel does not say.
    pub release: String,
    /// A directory of modules, to be loaded in the order of their names.
    pub modules: Option<PathBuf>,
    /// The size of its pages.
    pub pages: PageSize,
}

/// Fetches Debian's stock arm64 kernel with its modules, for [`import_kernel`].
pub fn debian_kernel(cache: &Cache) -> Result<PathBuf> {
    let root = arm64_packages(cache, Suite::Backports, &["linux-image-arm64"])?.root;
    let is_kernel = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default();
        name.as_bytes().starts_with(b"vmlinuz") && root.join(path).is_file()
    };
    let found = files::list(&root, |_| true)?.into_iter().find(is_kernel);
    Ok(root.join(found.context("Debian's package holds no vmlinuz")?))
}

/// The `.config` of Debian's cloud kernel of a release.
pub(super) fn debian_config(cache: &Cache, release: Release) -> Result<String> {
    let package = format!("linux-config-{release}");
    let root = arm64_packages(cache, Suite::Backports, &[&package])?.root;
    let mut xz = Command::new("xz");
    xz.args(["--decompress", "--stdout"]).arg(root.join(format!(
        "usr/src/{package}/config.arm64_none_cloud-arm64.xz"
    )));
    tool::output(xz)
}

/// Checks and unpacks a kernel file. Its modules are those in the nearest `lib/modules/RELEASE` or
/// `usr/lib/modules/RELEASE` at or above the file's directory.
pub fn import_kernel(cache: &Cache, path: &Path, modules: Modules) -> Result<Imported> {
    let wanted = &match modules {
        Modules::Level => LEVEL_MODULES.to_vec(),
        Modules::System => [&LEVEL_MODULES[..], &SYSTEM_MODULES].concat(),
    };
    let path = path.canonicalize()?;
    ensure!(
        path.metadata()?.len() <= MAX_LEN as u64,
        "it is over {} MiB, which no kernel is; a disk image goes to --rootfs",
        MAX_LEN >> 20
    );
    let digest = digest::of_file(&path)?;
    let entry = cache.entry(&format!("imported/{}", &digest[..24]), |staging, _| {
        let kernel = KernelFile::read(&path)?;
        files::write(&staging.join("release"), kernel.release())?;
        if kernel.was_packed {
            files::write(&staging.join("Image"), kernel.image)?;
        }
        Ok(())
    })?;
    let release = fs_err::read_to_string(entry.join("release"))?;
    let modules = module_tree(&path, &release).map(|tree| {
        let failure = || format!("cannot use the modules in {}", tree.display());
        let changed = tree.metadata().with_context(failure)?.mtime().to_le_bytes();
        let mut fields = Fields::default();
        fields.add(digest).add(wanted.join(" "));
        let key = fields.add(tree.as_os_str().as_bytes()).add(changed).key();
        cache
            .entry(&format!("imported/{key}"), |staging, _| {
                gather(&tree, wanted, staging)
            })
            .with_context(failure)
    });
    let unpacked = Some(entry.join("Image")).filter(|unpacked| unpacked.exists());
    let image = unpacked.unwrap_or(path);
    Ok(Imported {
        pages: PageSize::of_image(&image)?,
        image,
        modules: modules.transpose()?,
        release,
    })
}

fn module_tree(kernel: &Path, release: &str) -> Option<PathBuf> {
    let places = |root: &Path| ["lib", "usr/lib"].map(|lib| root.join(lib).join("modules"));
    let trees = kernel.ancestors().flat_map(places);
    trees
        .map(|place| place.join(release))
        .find(|tree| tree.join("kernel").is_dir())
}

/// Packages come without `modules.dep`, so each module is asked what it needs.
fn gather(tree: &Path, wanted: &[&str], out: &Path) -> Result<()> {
    let mut available = BTreeMap::new();
    for path in files::list(tree, |_| true)? {
        let file_name = path.file_name().unwrap_or_default().to_string_lossy();
        if let Some((name, "" | ".gz" | ".xz" | ".zst")) = file_name.split_once(".ko") {
            available.insert(name.replace('-', "_"), tree.join(&path));
        }
    }
    let mut count = 0;
    wanted
        .iter()
        .try_for_each(|name| add(name, &mut available, &mut count, out))
}

/// Adds a module after those that it needs, unless it has been added.
fn add(
    name: &str,
    available: &mut BTreeMap<String, PathBuf>,
    count: &mut usize,
    out: &Path,
) -> Result<()> {
    let Some(path) = available.remove(&name.replace('-', "_")) else {
        return Ok(());
    };
    let module = unpack(&path, &out.join("module")).with_context(|| path.display().to_string())?;
    ensure!(
        module.starts_with(b"\x7fELF"),
        "{} is not a module",
        path.display()
    );
    let mut strings = module.split(|byte| *byte == 0);
    let needs = strings.find_map(|text| text.strip_prefix(b"depends="));
    for other in String::from_utf8_lossy(needs.unwrap_or_default()).split(',') {
        add(other, available, count, out)?;
    }
    *count += 1;
    files::write(&out.join(format!("{count:03}-{name}.ko")), module)
}

fn unpack(path: &Path, scratch: &Path) -> Result<Vec<u8>> {
    let suffix = path.extension().unwrap_or_default();
    let mut command = Command::new(match suffix.as_bytes() {
        b"gz" => "gzip",
        b"xz" => "xz",
        b"zst" => "zstd",
        _ => return Ok(fs_err::read(path)?),
    });
    let packed = scratch.with_extension(suffix);
    files::write(&packed, fs_err::read(path)?)?;
    command.arg("-d").arg(&packed);
    tool::run(command)?;
    let module = fs_err::read(scratch)?;
    files::remove(&packed).and(files::remove(scratch))?;
    Ok(module)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modules_are_found_beside_their_kernel_and_follow_what_they_need() -> Result<()> {
        let root = tempfile::tempdir()?;
        let at = |path: &str| root.path().join(path);
        let mut kernel = vec![0; 56];
        kernel[18] = 1;
        kernel[24] = 0b1110;
        kernel.extend(b"ARM\x64\0\0\0\0Linux version 7.3.1+b-arm64 (a@b)");
        files::write(&at("boot/vmlinuz"), kernel)?;
        let cache = Cache::at(&at("cache"))?;
        assert_eq!(
            import_kernel(&cache, &at("boot/vmlinuz"), Modules::Level)?.modules,
            None
        );

        let tree = at("usr/lib/modules/7.3.1+b-arm64/kernel");
        for (name, needs) in [
            ("ext4", "jbd2,crc-16"),
            ("jbd2", "crc-16"),
            ("crc_16", ""),
            ("nfs", ""),
            ("overlay", ""),
        ] {
            files::write(
                &tree.join(format!("{name}.ko")),
                format!("\x7fELF\0depends={needs}\0"),
            )?;
        }
        let mut xz = Command::new("xz");
        xz.arg(tree.join("jbd2.ko"));
        tool::run(xz)?;

        let imported = import_kernel(&cache, &at("boot/vmlinuz"), Modules::Level)?;
        assert_eq!(imported.image, at("boot/vmlinuz").canonicalize()?);
        assert_eq!(imported.pages, PageSize::Kib64);
        let names = files::list(&imported.modules.unwrap(), |_| true)?;
        assert_eq!(
            names,
            ["001-crc-16.ko", "002-jbd2.ko", "003-ext4.ko"].map(PathBuf::from)
        );

        let system = import_kernel(&cache, &at("boot/vmlinuz"), Modules::System)?;
        assert!(system.modules.unwrap().join("004-overlay.ko").exists());
        Ok(())
    }
}
