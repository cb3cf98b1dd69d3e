//! Runs the kernel's build system, reproducibly, and repairs a tree after an interrupted run.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::SystemTime;

use anyhow::{Result, ensure};

use super::config::Config;
use super::listing::product;
use super::tree::Tree;
use crate::base::files::{self, Content};
use crate::base::report::Reporter;
use crate::base::tool;
use crate::base::toolchain::{self, CROSS_COMPILE};

const ENVIRONMENT: [(&str, &str); 7] = [
    ("ARCH", "arm64"),
    ("CROSS_COMPILE", CROSS_COMPILE),
    ("KBUILD_BUILD_HOST", "nestvm"),
    ("KBUILD_BUILD_TIMESTAMP", "Thu Jan  1 00:00:00 UTC 2026"),
    ("KBUILD_BUILD_USER", "nestvm"),
    ("KBUILD_BUILD_VERSION", "1"),
    ("LOCALVERSION", ""),
];

/// Exists from the start of a run of make until one succeeds.
const UNFINISHED: &str = "unfinished";
/// Holds the compiler's temporary files, where the next build clears those of a killed one.
const TEMPORARY: &str = "tmp";

/// Everything besides source and configuration that decides the kernel's bytes.
pub(super) fn toolchain() -> Result<String> {
    let mut description = format!("{ENVIRONMENT:?}");
    for program in ["gcc", "ld"] {
        let mut command = Command::new(format!("{CROSS_COMPILE}{program}"));
        command.arg("--version");
        description += &tool::output(command)?;
    }
    Ok(description)
}

pub(super) fn check_location(cache: &Path) -> Result<()> {
    let real = fs_err::canonicalize(cache)?.display().to_string();
    ensure!(
        !real.contains([' ', ':']),
        "Linux cannot be built under {real:?}, which has a space or a colon in it; set \
         NESTVM_CACHE to another directory"
    );
    Ok(())
}

/// Builds `arch/arm64/boot/Image`. `setup` identifies the configuration and the toolchain.
pub(super) fn make_image(
    tree: &Tree,
    config: &Config,
    setup: &str,
    title: &str,
    reporter: &dyn Reporter,
) -> Result<()> {
    let mut progress = reporter.start(format!("Building {title}"));
    let unfinished = tree.dir().join(UNFINISHED);
    files::write(&unfinished, "")?;
    files::empty_dir(&tree.dir().join(TEMPORARY))?;

    let stamp = Content::Data(setup.into());
    if Content::read(&tree.config_stamp())? != stamp {
        files::remove(&tree.config_stamp())?;
        progress.update("configuring".into());
        configure(tree, config)?;
        stamp.write(&tree.config_stamp())?;
    }

    let mut compiled = 0;
    tool::run_watching(make(tree, "Image")?, |line| {
        if line.starts_with("  CC ") {
            compiled += 1;
            progress.update(format!(
                "{compiled} files compiled; a first build has 1,000 to 3,000"
            ));
        }
        let step = line.strip_prefix("  ");
        step.is_some_and(|step| step.starts_with(char::is_uppercase))
    })
    .map_err(|error| match error.is::<tool::FullDisk>() {
        true => error,
        false => error.context(format!(
            "compilation failed in {} (removing it forces a clean build)",
            tree.dir().display()
        )),
    })?;
    files::remove(&unfinished)
}

fn configure(tree: &Tree, config: &Config) -> Result<()> {
    let dot_config = tree.linux().join(".config");
    tool::run(make(tree, "tinyconfig")?)?;
    // The last assignment to an option wins.
    let merged = [fs_err::read(&dot_config)?, config.fragment().into()].concat();
    files::write(&dot_config, merged)?;
    tool::run(make(tree, "olddefconfig")?)?;
    config.check_survival(&String::from_utf8_lossy(&fs_err::read(&dot_config)?))
}

fn make(tree: &Tree, target: &str) -> Result<Command> {
    let mut make = cross_make(tree.command("make")?, &tree.dir().join(TEMPORARY));
    make.arg(target);
    Ok(make)
}

/// Has `make` build Linux for arm64.
pub(super) fn cross_make(make: Command, temporary: &Path) -> Command {
    let mut make = toolchain::cross_make(make, temporary);
    make.envs(ENVIRONMENT);
    make
}

/// A killed compiler leaves a partial file that looks up to date. Kbuild remakes whatever has no
/// record, so this removes the records that do not vouch for their product, and keeps the rest.
pub(super) fn recover(tree: &Tree) -> Result<()> {
    let Some(started) = modified(&tree.dir().join(UNFINISHED)) else {
        return Ok(());
    };
    let linux = tree.linux();
    for path in files::list(&linux, |_| true)? {
        let path = linux.join(path);
        let is_suspect = match product(&path) {
            Some(product) => {
                modified(&product) > modified(&path) || !is_whole_record(&fs_err::read(&path)?)
            }
            None => is_unwritten_source(&path, started),
        };
        if is_suspect {
            files::remove(&path)?;
        }
    }
    Ok(())
}

/// A record that lists dependencies ends with an empty rule for them.
fn is_whole_record(record: &[u8]) -> bool {
    let record = String::from_utf8_lossy(record);
    record.ends_with('\n') && (!record.contains("\nsource_") || record.contains("):\n"))
}

/// A few sources are generated by redirection and have no record.
fn is_unwritten_source(path: &Path, since: SystemTime) -> bool {
    let suffix = path.extension().unwrap_or_default();
    (suffix == "c" || suffix == "h" || suffix == "S")
        && fs::symlink_metadata(path).is_ok_and(|meta| meta.len() == 0)
        && modified(path) > Some(since)
}

fn modified(path: &Path) -> Option<SystemTime> {
    fs::symlink_metadata(path).ok()?.modified().ok()
}
