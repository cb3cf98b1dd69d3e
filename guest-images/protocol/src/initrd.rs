//! The initrd of one level: the initramfs, its plan, and the images of the levels below.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use cpio::newc::{self, Builder};
use walkdir::WalkDir;

use crate::link::encode;
use crate::{Plan, Request};

/// Requests that an agent reads before those on its link, starting with its plan.
pub const PRELOADED_REQUESTS: &str = "/nestvm/requests";
/// Modules that `init` loads, in the order of their names.
pub const MODULES: &str = "/nestvm/modules";
const DIRECTORY: &str = "/nestvm";

/// Writes the initrd for the level that is to carry out `plan` and then `requests`.
///
/// The paths in `plan` are the caller's; the stored plan names the copies and the devices.
pub fn write_initrd(path: &Path, plan: &Plan, requests: &[Request]) -> io::Result<()> {
    // It holds the command's variables, and perhaps copies of private files.
    let mut private = File::options();
    private.write(true).create(true).truncate(true).mode(0o600);
    let mut out = BufWriter::new(private.open(path)?);
    io::copy(&mut File::open(&plan.initramfs)?, &mut out)?;
    append(&mut out, DIRECTORY, 0o040_700, 0, |_| Ok(()))?;

    let mut plan = plan.clone();
    if let Some(modules) = plan.modules.take() {
        append_copy(&mut out, &modules, MODULES)?;
    }
    plan.attachments = plan.attachments.in_guest();
    for (source, name) in plan.relocate(Path::new(DIRECTORY)) {
        append_copy(&mut out, &source, &format!("{DIRECTORY}/{name}"))?;
    }

    let mut frames = encode(&Request::Start(Box::new(plan)))?;
    for request in requests {
        frames.extend(encode(request)?);
    }
    let length = frames.len() as u64;
    append(&mut out, PRELOADED_REQUESTS, 0o100_400, length, |entry| {
        entry.write_all(&frames)
    })?;
    newc::trailer(out)?.flush()
}

fn append_copy(out: &mut BufWriter<File>, source: &Path, path: &str) -> io::Result<()> {
    for item in WalkDir::new(source).sort_by_file_name() {
        let item = item?;
        let path = match item.depth() {
            0 => path.into(),
            _ => format!("{path}/{}", item.file_name().display()),
        };
        let mut file = File::open(item.path())?;
        let metadata = file.metadata()?;
        if metadata.is_dir() {
            append(&mut *out, &path, 0o040_700, 0, |_| Ok(()))?;
        } else {
            append(&mut *out, &path, 0o100_500, metadata.len(), |entry| {
                io::copy(&mut file, entry).map(drop)
            })?;
        }
    }
    Ok(())
}

fn append<W: Write>(
    out: W,
    path: &str,
    mode: u32,
    length: u64,
    fill: impl FnOnce(&mut newc::Writer<W>) -> io::Result<()>,
) -> io::Result<()> {
    let length = u32::try_from(length)
        .map_err(|_| io::Error::other("a boot image is over the limit of 4 GiB"))?;
    let header = Builder::new(path.trim_start_matches('/')).mode(mode);
    let mut entry = header.write(out, length);
    fill(&mut entry)?;
    entry.finish().map(drop)
}
