//! A guest that is ready to be started, in a directory of its own.

use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail};
use nestvm_os::end_with_this_thread;
use nestvm_protocol::{
    DeviceId, End, Entry, Guest, LostWrite, Program, Shutdown, Vhost, VmmRecord, write_initrd,
};
use nestvm_vmm::Ending;
use nestvm_vmm::config::VmConfig;

use super::config::{self, API_SOCKET, CONFIG, END_REPORT, INITRD, STATS_SOCKET, VSOCK_SOCKET};
use super::counters::Counters;
use super::listener::Listener;
use super::vmms::{self, Boot, Invocation};
use super::{devices, pages};
use crate::init::kernel_log;
use crate::link::{Assignment, DEFAULT_VSOCK_PORT, VSOCK_PORT_VARIABLE};
use crate::system::program;
use crate::system::shares::offer::Offer;

const VMM_ERRORS: &str = "errors";

pub struct PreparedVm {
    guest: Guest,
    program: PathBuf,
    config: VmConfig,
    directory: PathBuf,
    listener: Listener,
    shares: Offer,
}

/// How a VMM starts. The `Entry` is that of its guest's `init`.
pub enum Start {
    Boot(Entry),
    /// Only VMMs with Firecracker's API have this one and the next.
    WithApi {
        entry: Entry,
        is_tracked: bool,
    },
    /// Ready to load a snapshot.
    Empty,
}

impl PreparedVm {
    /// `borrowed` are the files of the devices that this level lends it.
    pub fn prepare(this: &Assignment, guest: &Guest, borrowed: Vec<PathBuf>) -> Result<Self> {
        let host = nestvm_vmm::host::probe()?;
        pages::prepare_for(guest)?;
        let directory = tempfile::Builder::new()
            .prefix("vm")
            .tempdir_in(&this.directory)?
            .keep();
        write_initrd(
            &directory.join(INITRD),
            (&guest.machine, &guest.node),
            &this.files,
            &[],
        )?;
        let listener = match guest.vsock {
            Vhost::No => Listener::behind_vmm(&directory)?,
            _ => Listener::in_kernel(guest.node.id)?,
        };
        let mut config = config::describe(guest, &this.files, listener.guest_cid, borrowed, &host);
        devices::configure(&this.node, &guest.node, &directory, &mut config)?;
        Ok(Self {
            program: match guest.program {
                Some(program) => this.files[program].into(),
                None => std::env::current_exe()?.with_file_name("nestvm-vmm"),
            },
            shares: Offer::new(this, &guest.node, &directory)?,
            guest: guest.clone(),
            config,
            listener,
            directory,
        })
    }

    pub fn guest(&self) -> &Guest {
        &self.guest
    }

    pub fn listener(&self) -> &Listener {
        &self.listener
    }

    pub fn shares(&self) -> &Offer {
        &self.shares
    }

    pub fn ram_kib(&self) -> u64 {
        u64::from(self.guest.machine.config.memory.mib) << 10
    }

    pub fn sve_bits(&self) -> Option<u16> {
        self.config.nested.sve_vl?.try_into().ok()
    }

    /// A file in the directory where the VMM runs.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    /// The VMM, with the console on its standard output.
    pub fn command(&self, start: Start) -> Result<Command> {
        let Invocation { words, file } = self.invocation(start)?;
        if let Some(file) = file {
            fs::write(self.directory.join(CONFIG), file)?;
        }
        let mut command = self.program();
        command
            .args(words)
            .current_dir(&self.directory)
            .stdin(match self.guest.machine.is_debugged {
                true => Stdio::piped(),
                false => Stdio::null(),
            })
            .stdout(Stdio::piped())
            .stderr(File::create(self.directory.join(VMM_ERRORS))?);
        end_with_this_thread(&mut command);
        Ok(command)
    }

    fn program(&self) -> Command {
        match self.guest.vmm.traits().program {
            Program::Debian { .. } => program::bundled(&self.program),
            Program::Own | Program::Users => Command::new(&self.program),
        }
    }

    fn invocation(&self, start: Start) -> Result<Invocation> {
        let mut boot = Boot {
            config: self.config.clone(),
            transport: self.guest.machine.config.transport,
            guest_cid: self.listener.guest_cid,
            has_api: self.guest.has_balloon,
        };
        let entry = match start {
            Start::Boot(entry) => entry,
            Start::WithApi { entry, is_tracked } => {
                (boot.has_api, boot.config.machine_config.track_dirty_pages) = (true, is_tracked);
                entry
            }
            Start::Empty => return Ok(Invocation::with_api()),
        };
        let port = Some(self.listener.port).filter(|port| *port != DEFAULT_VSOCK_PORT);
        let setting = port.map(|port| format!("{VSOCK_PORT_VARIABLE}={port}"));
        boot.config.boot_source.boot_args = Some(self.guest.machine.command_line(&entry, setting));
        vmms::invocation(self.guest.vmm, &boot)
    }

    /// What runs the guest, and how it is configured.
    pub fn record(&self) -> Result<VmmRecord> {
        let version = match self.guest.vmm.is_own() {
            true => concat!("nestvm-vmm ", env!("CARGO_PKG_VERSION")).into(),
            false => program::output(self.program().arg("--version"))
                .context("cannot ask the VMM for its version")?,
        };
        let Invocation { mut words, file } = self.invocation(Start::Boot(Entry::Guest))?;
        words.extend(file);
        Ok(VmmRecord {
            version: version.trim().lines().next().unwrap_or_default().into(),
            configuration: words.join(" "),
        })
    }

    /// The counters of the guest that process `pid` runs.
    pub fn counters(&self, pid: u32) -> Counters {
        let socket = self
            .guest
            .vmm
            .is_own()
            .then(|| self.directory.join(STATS_SOCKET));
        Counters { pid, socket }
    }

    /// For a VM that has ended and will not be started again.
    pub fn discard(&self) -> Result<()> {
        Ok(fs::remove_dir_all(&self.directory)?)
    }

    /// Gives back its memory. The VM cannot be started afterwards.
    pub fn free_initrd(&self) -> Result<()> {
        Ok(fs::remove_file(self.directory.join(INITRD))?)
    }

    /// Kills the VMM, and clears the way for the next.
    pub fn end(&self, vmm: &mut Child) -> Result<()> {
        vmm.kill()?;
        vmm.wait()?;
        for socket in [API_SOCKET, STATS_SOCKET, VSOCK_SOCKET] {
            // Not every VMM has each.
            let _ = fs::remove_file(self.directory.join(socket));
        }
        Ok(())
    }

    /// If the VMM cannot bypass this level's page cache, that is kept empty and from reading ahead.
    pub fn forget_cached_disks(&self) -> Result<()> {
        let is_needed = !self.guest.vmm.traits().can_bypass_cache;
        for drive in self
            .config
            .drives
            .iter()
            .filter(|drive| is_needed && drive.direct)
        {
            let queue = Path::new("/sys/block").join(drive.path_on_host.strip_prefix("/dev")?);
            fs::write(queue.join("queue/read_ahead_kb"), "0")?;
            let disk = File::open(&drive.path_on_host)?;
            disk.sync_all()?;
            rustix::fs::fadvise(disk, 0, None, rustix::fs::Advice::DontNeed)?;
        }
        Ok(())
    }

    /// Why a VMM that has ended could not borrow its devices, if that is why it has.
    pub fn refused_loan(&self) -> Option<String> {
        match self.end_report()? {
            Ending::CannotBorrow { cause, .. } => Some(cause),
            _ => None,
        }
    }

    /// Other VMMs leave none, and neither does one that was killed.
    fn end_report(&self) -> Option<Ending> {
        serde_json::from_slice(&fs::read(self.directory.join(END_REPORT)).ok()?).ok()
    }

    /// Waits for a VMM whose console has closed.
    pub fn wait(&self, vmm: &mut Child) -> Result<End> {
        let status = vmm.wait()?;
        let errors = fs::read(self.directory.join(VMM_ERRORS))?;
        Ok(End::Failed(match self.end_report() {
            Some(Ending::PoweredOff) => return Ok(End::ShutDown(Shutdown::PowerOff)),
            Some(Ending::WriteLost { drive_id, cause }) => {
                let disk = DeviceId(drive_id);
                return Ok(End::LostWrite(LostWrite { disk, cause }));
            }
            Some(Ending::TooLittleMemory { cause }) => format!("{cause}; raise --memory"),
            Some(Ending::TooMuchMemory { cause }) => format!("{cause}; lower --memory"),
            Some(Ending::Failed { cause } | Ending::CannotBorrow { cause, .. }) => cause,
            _ if status.signal() == Some(libc::SIGKILL) && kernel_log::shows_oom_kill(vmm.id()) => {
                bail!("Out of memory: its kernel killed its guest's VMM")
            }
            // A crash does the same, and only the console can tell them apart.
            _ if status.success() => "it was reset or switched off".into(),
            _ => match String::from_utf8_lossy(&errors).trim() {
                "" => format!("its VMM ended with {status}"),
                errors => format!("its VMM ended with {status}: {errors}"),
            },
        }))
    }
}
