//! Saves and restores a probe. Only Firecracker's API is used, so both VMMs get the same requests.

pub mod pager;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nestvm_protocol::MemoryBackend;
use serde_json::json;

use super::probe::{self, Probe, Question};
use crate::vm::{Api, PreparedVm, Start};
use pager::Pager;

// In the VM's directory.
const STATE: &str = "state";
const MEMORY: &str = "memory";
const PAGER_SOCKET: &str = "pager";

fn save(guest: &mut Probe, kind: &str) -> Result<()> {
    let body = json!({"snapshot_type": kind, "snapshot_path": STATE, "mem_file_path": MEMORY});
    guest.api.send("PUT /snapshot/create", &body)
}

/// Ends the guest, and leaves a full snapshot of it.
pub fn take_base(mut guest: Probe) -> Result<()> {
    guest.set_state("Paused")?;
    save(&mut guest, "Full")?;
    guest.end()
}

pub fn remove(vm: &PreparedVm) -> Result<()> {
    [STATE, MEMORY]
        .iter()
        .try_for_each(|name| Ok(fs::remove_file(vm.path(name))?))
}

/// The guest must be paused.
pub fn save_diff(guest: &mut Probe) -> Result<()> {
    save(guest, "Diff")
}

/// This must outlive the VMM that it starts.
pub struct Restore<'a> {
    vm: &'a PreparedVm,
    base: &'a PreparedVm,
    command: Command,
    pager: Option<Pager>,
}

impl<'a> Restore<'a> {
    /// Does what a fleet would have done before it needs `vm` to be a clone of `base`.
    pub fn prepare(
        vm: &'a PreparedVm,
        base: &'a PreparedVm,
        backend: MemoryBackend,
    ) -> Result<Self> {
        let pager = (backend == MemoryBackend::Uffd)
            .then(|| Pager::start(&vm.path(PAGER_SOCKET), &base.path(MEMORY)));
        Ok(Self {
            vm,
            base,
            command: vm.command(Start::Empty)?,
            pager: pager.transpose()?,
        })
    }

    /// Returns at the guest's first answer. It had answered `questions` when it was saved.
    pub fn run(&mut self, questions: u8) -> Result<Probe<'a>> {
        let (kind, path) = match self.pager {
            Some(_) => ("Uffd", PAGER_SOCKET.into()),
            None => ("File", self.base.path(MEMORY)),
        };
        let load = json!({
            "snapshot_path": self.base.path(STATE),
            "mem_backend": {"backend_type": kind, "backend_path": path},
            // Neither a mapped file nor a handler gives any other.
            "huge_pages": "None",
            "resume_vm": true,
        });
        let vm = self.vm;
        let mut vmm = self.command.spawn().context("cannot start the VMM")?;
        let mut api = Api::connect(vm, &mut vmm)?;
        api.send("PUT /snapshot/load", &load)?;
        let mut guest = Probe { vm, vmm, api };
        let count = guest.ask(Question::Count)?;
        ensure!(
            count == questions + 1,
            "the restored guest counts {count} questions, not {}",
            questions + 1
        );
        Ok(guest)
    }
}

/// A guest whose written pages are tracked.
pub struct Writer<'a>(pub Probe<'a>);

impl<'a> Writer<'a> {
    /// The first diff holds its boot, and the second its first use of the memory that it writes.
    pub fn start(vm: &'a PreparedVm) -> Result<Self> {
        let mut this = Self(Probe::boot(vm, true)?);
        for _ in 0..2 {
            this.write_and_pause()?;
            save_diff(&mut this.0)?;
            this.take_sizes()?;
        }
        Ok(this)
    }

    pub fn write_and_pause(&mut self) -> Result<()> {
        self.0.set_state("Resumed")?;
        self.0.ask(Question::Write)?;
        self.0.set_state("Paused")
    }

    /// Removes the last diff, and returns the bytes that its memory and its state took.
    pub fn take_sizes(&self) -> Result<[u64; 2]> {
        let vm = self.0.vm;
        let memory = vm.path(MEMORY).metadata()?.blocks() * 512;
        let state = vm.path(STATE).metadata()?.len();
        ensure!(
            memory >= probe::WRITTEN_BYTES as u64,
            "the diff has only {memory} bytes"
        );
        remove(vm)?;
        Ok([memory, state])
    }
}
