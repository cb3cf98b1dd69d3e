//! `boot`: a guest's start, as far as `init`.

use std::io::{BufReader, Read, Write};
use std::process::{Child, Command};

use anyhow::{Context, Error, Result, bail};

use crate::vm::PreparedVm;

/// A byte that no kernel message holds.
const REACHED_INIT: u8 = 0x06;

const MAX_CONSOLE_BYTES: u64 = 1 << 20;
const LAST_WORDS: [&str; 5] = [
    "nestvm-agent: ",
    "Out of memory",
    "WARNING: ",
    "BUG: ",
    "Kernel panic",
];

pub fn announce() -> Result<()> {
    let mut console = std::io::stdout();
    console.write_all(&[REACHED_INIT])?;
    Ok(console.flush()?)
}

pub fn probe() -> Result<()> {
    announce()?;
    loop {
        std::thread::park();
    }
}

/// Returns once the guest has announced itself.
pub fn start(vm: &PreparedVm, command: &mut Command) -> Result<Child> {
    let mut vmm = command.spawn().context("cannot start the VMM")?;
    let console = vmm.stdout.as_mut().context("the VMM has no console")?;
    for byte in BufReader::new(console).bytes() {
        if byte? == REACHED_INIT {
            return Ok(vmm);
        }
    }
    let end = vm.wait(&mut vmm)?;
    bail!("its guest did not reach init: {end}")
}

/// Adds what a guest's kernel or `init` has said of its failure. Its VMM must have ended.
pub fn with_last_words(error: Error, console: Option<impl Read>) -> Error {
    let mut bytes = Vec::new();
    if let Some(console) = console {
        let _ = console.take(MAX_CONSOLE_BYTES).read_to_end(&mut bytes);
    }
    let text = String::from_utf8_lossy(&bytes);
    let is_telling = |line: &&str| LAST_WORDS.iter().any(|words| line.contains(words));
    match text.lines().find(is_telling) {
        Some(line) => error.context(format!("its guest has said `{}`", line.trim())),
        None => error,
    }
}
