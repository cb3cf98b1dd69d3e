//! A guest that only answers questions over vsock: its `init`, and its hypervisor's side.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nestvm_protocol::Entry;
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, VsockAddr};
use serde_json::json;

use super::boot;
use super::working_set::{WorkingSet, Writes};
use crate::vm::{Api, Counters, PreparedVm, Start, VSOCK_SOCKET};

pub const WRITTEN_BYTES: usize = 10 << 20;

const PORT: u32 = 52;
/// A restored guest closes its connections, and may take the first new one for an old one.
const ATTEMPTS: usize = 5;
/// For what a kernel goes on doing after it has started `init`.
const SETTLING: Duration = Duration::from_millis(200);

const COUNT: u32 = 0;
const WRITE: u32 = 1;
const PASS: u32 = 2;

/// The answer to each is how many there have been.
#[derive(Clone, Copy)]
pub enum Question {
    Count,
    /// After changing each page of the same 10 MiB.
    Write,
    /// After a pass over its working set, which is a third of its RAM.
    Pass(Writes),
}

pub fn main() -> Result<()> {
    let listener = socket::socket(
        AddressFamily::Vsock,
        SockType::Stream,
        SockFlag::empty(),
        None,
    )?;
    socket::bind(
        listener.as_raw_fd(),
        &VsockAddr::new(libc::VMADDR_CID_ANY, PORT),
    )?;
    socket::listen(&listener, Backlog::MAXCONN)?;
    boot::announce()?;
    let (mut memory, mut set, mut count) = (vec![0; WRITTEN_BYTES], None, 0_u8);
    loop {
        let (mut client, mut words) = (File::from(rustix::net::accept(&listener)?), [0; 4]);
        if client
            .read_exact(bytemuck::bytes_of_mut(&mut words))
            .is_err()
        {
            continue;
        }
        count = count.wrapping_add(1);
        let mut is_intact = true;
        match words {
            [WRITE, ..] => std::hint::black_box(&mut memory).fill(count | 0x80),
            [PASS, mib, stride, stamp] => {
                let known = set.take().map_or_else(|| WorkingSet::new(mib), Ok)?;
                is_intact = set
                    .insert(known)
                    .pass_on_every_cpu(Writes { stride, stamp });
            }
            _ => {}
        }
        client.write_all(&[count, is_intact.into()])?;
    }
}

pub struct Probe<'a> {
    pub vm: &'a PreparedVm,
    pub vmm: Child,
    pub api: Api,
}

impl<'a> Probe<'a> {
    /// Returns once it has answered one question, and settled.
    pub fn boot(vm: &'a PreparedVm, is_tracked: bool) -> Result<Self> {
        let entry = Entry::SnapshotProbe;
        let mut command = vm.command(Start::WithApi { entry, is_tracked })?;
        let mut vmm = boot::start(vm, &mut command)?;
        let api = Api::connect(vm, &mut vmm)?;
        let mut this = Self { vm, vmm, api };
        this.ask(Question::Count)?;
        std::thread::sleep(SETTLING);
        Ok(this)
    }

    /// A failure ends the guest.
    pub fn ask(&mut self, question: Question) -> Result<u8> {
        self.try_to_ask(question).map_err(|error| {
            // It may have ended by itself.
            let _ = self.vmm.kill();
            boot::with_last_words(error, self.vmm.stdout.take())
        })
    }

    fn try_to_ask(&self, question: Question) -> Result<u8> {
        let words = match question {
            Question::Count => [COUNT; 4],
            Question::Write => [WRITE; 4],
            Question::Pass(Writes { stride, stamp }) => [
                PASS,
                (self.vm.ram_kib() / 3 / 1024).try_into()?,
                stride,
                stamp,
            ],
        };
        let connect = || {
            let mut stream = BufReader::new(UnixStream::connect(self.vm.path(VSOCK_SOCKET))?);
            stream
                .get_mut()
                .write_all(format!("CONNECT {PORT}\n").as_bytes())?;
            ensure!(stream.skip_until(b'\n')? > 0, "it refuses the connection");
            Ok(stream)
        };
        let connected = (1..ATTEMPTS)
            .find_map(|_| connect().ok())
            .map_or_else(connect, Ok);
        let (mut stream, mut answer) = (connected.context("cannot reach the guest")?, [0; 2]);
        (stream.get_mut().write_all(bytemuck::bytes_of(&words)))
            .and_then(|()| stream.read_exact(&mut answer))
            .context("the guest does not answer")?;
        let [count, is_intact] = answer;
        ensure!(
            is_intact == 1,
            "a page of its guest has lost what was written to it"
        );
        Ok(count)
    }

    pub fn set_state(&mut self, state: &str) -> Result<()> {
        self.api.send("PATCH /vm", &json!({"state": state}))
    }

    pub fn counters(&self) -> Counters {
        self.vm.counters(self.vmm.id())
    }

    pub fn end(mut self) -> Result<()> {
        self.vm.end(&mut self.vmm)
    }
}
