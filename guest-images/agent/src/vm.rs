//! One guest, in a `nestvm-vmm` process.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nestvm_protocol::{
    Attachments, COMMON_BOOT_ARGS, Disk, Entry, Event, Guest, NESTED_BOOT_ARG, Plan, Sender,
    SveLength, Transport, TrapCounters, write_initrd,
};
use nestvm_vmm::config::{
    BootSource, CacheType, Drive, HugePages, MachineConfig, Nested, NetworkInterface, VmConfig,
    Vsock,
};
use nestvm_vmm::host::HostCapabilities;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::uplink::VSOCK_PORT;
use crate::{sve, workload};

// In the VM's own directory, where the VMM runs.
const CONFIG: &str = "config.json";
const INITRD: &str = "initrd";
const SCRATCH_DISK: &str = "scratch.img";
const STATS_SOCKET: &str = "stats";
const VMM_ERRORS: &str = "errors";
const VSOCK_SOCKET: &str = "vsock";

/// How long a guest may take to power off once its agent has gone.
const POWER_OFF_GRACE: Duration = Duration::from_secs(10);

pub struct Vm {
    vmm: Child,
    console: JoinHandle<()>,
    directory: PathBuf,
}

impl Vm {
    /// Starts the guest and waits for its agent. If the guest stops first, the link is empty.
    pub fn boot(
        guest: &Guest,
        plan: &Plan,
        parent: &Path,
        events: &Sender<Event>,
    ) -> Result<(Self, UnixStream)> {
        let host = nestvm_vmm::host::probe()?;
        let directory = tempfile::Builder::new()
            .prefix("vm")
            .tempdir_in(parent)?
            .keep();
        prepare(guest, plan, &host, &directory)
            .with_context(|| format!("cannot prepare L{} in {}", plan.level, parent.display()))?;
        let socket = directory.join(format!("{VSOCK_SOCKET}_{VSOCK_PORT}"));
        let listener = UnixListener::bind(&socket)
            .with_context(|| format!("cannot listen on {}", socket.display()))?;

        let mut vmm = spawn_vmm(guest, &directory).context("cannot start nestvm-vmm")?;
        let output = vmm.stdout.take().context("the VMM has no console")?;
        let (events, level) = (events.clone(), plan.level);
        let console = thread::spawn(move || {
            let _ = events.pump(output, |bytes| Event::Console { level, bytes });
            // Wakes `accept` if the guest never did.
            let _ = UnixStream::connect(socket);
        });

        let (link, _) = listener.accept()?;
        fs::remove_file(directory.join(INITRD))?;
        Ok((
            Self {
                vmm,
                console,
                directory,
            },
            link,
        ))
    }

    pub fn pid(&self) -> u32 {
        self.vmm.id()
    }

    pub fn counters(&self) -> Result<TrapCounters> {
        let socket = UnixStream::connect(self.directory.join(STATS_SOCKET))
            .context("cannot reach the VMM's counters")?;
        serde_json::from_reader(BufReader::new(socket)).context("cannot read the VMM's counters")
    }

    /// Waits for the VMM and the rest of its console, and says how it ended.
    pub fn wait(mut self) -> Result<String> {
        let start = Instant::now();
        while !self.console.is_finished() {
            if start.elapsed() > POWER_OFF_GRACE {
                self.vmm.kill()?;
                return Ok("its agent stopped".into());
            }
            thread::sleep(Duration::from_millis(100));
        }
        let status = self.vmm.wait()?;
        let errors = fs::read_to_string(self.directory.join(VMM_ERRORS))?;
        Ok(match errors.trim() {
            _ if status.success() => "it powered off or rebooted".into(),
            "" => format!("its VMM ended with {status}"),
            errors => errors.into(),
        })
    }
}

fn prepare(guest: &Guest, plan: &Plan, host: &HostCapabilities, directory: &Path) -> Result<()> {
    write_initrd(&directory.join(INITRD), plan, &[])?;
    if guest.scratch_disk {
        workload::block::create_scratch_disk(&directory.join(SCRATCH_DISK))?;
    }
    let config = serde_json::to_vec(&configure(guest, &plan.attachments, host))?;
    Ok(fs::write(directory.join(CONFIG), config)?)
}

fn configure(guest: &Guest, attachments: &Attachments, host: &HostCapabilities) -> VmConfig {
    let nested = if guest.entry == Entry::El2 {
        NESTED_BOOT_ARG
    } else {
        ""
    };
    let extra = &guest.boot_args;
    let scratch_disk = Drive {
        drive_id: "scratch".into(),
        path_on_host: SCRATCH_DISK.into(),
        ..Default::default()
    };
    let users_disk = |(index, disk): (usize, &Disk)| Drive {
        drive_id: format!("disk{index}"),
        path_on_host: disk.path.clone(),
        is_read_only: disk.read_only,
        cache_type: CacheType::Writeback,
        ..Default::default()
    };
    let users_disks = attachments.disks.iter().enumerate().map(users_disk);
    let interface = attachments.network.map(|network| NetworkInterface {
        iface_id: "uplink".into(),
        host_dev_name: network.tap_name(),
        ..Default::default()
    });
    let sve_vl = match guest.sve {
        SveLength::Off => None,
        SveLength::Longest => sve::longest().filter(|_| host.sve),
        SveLength::Half => sve::longest().filter(|_| host.sve).map(sve::half),
        SveLength::Bits(bits) => Some(bits),
    };
    VmConfig {
        boot_source: BootSource {
            kernel_image_path: guest.kernel.clone(),
            initrd_path: Some(INITRD.into()),
            boot_args: Some(format!(
                "console=ttyS0 {COMMON_BOOT_ARGS} {nested} {extra} -- guest"
            )),
        },
        machine_config: MachineConfig {
            vcpu_count: guest.vcpus.into(),
            mem_size_mib: guest.memory_mib.into(),
            huge_pages: HugePages::Transparent,
            ..Default::default()
        },
        drives: users_disks
            .chain(guest.scratch_disk.then_some(scratch_disk))
            .collect(),
        network_interfaces: interface.into_iter().collect(),
        vsock: Some(Vsock {
            guest_cid: 3,
            uds_path: VSOCK_SOCKET.into(),
            ..Default::default()
        }),
        nested: Nested {
            el2: guest.entry != Entry::El1,
            e2h0: guest.entry == Entry::El2E2h0,
            sve_vl: sve_vl.map(u32::from),
            pointer_auth: host.pointer_auth,
            stats_uds_path: Some(STATS_SOCKET.into()),
        },
        ..Default::default()
    }
}

fn spawn_vmm(guest: &Guest, directory: &Path) -> io::Result<Child> {
    let mut command = Command::new(std::env::current_exe()?.with_file_name("nestvm-vmm"));
    command
        .args(["--no-api", "--config-file", CONFIG])
        .args((guest.transport == Transport::Pci).then_some("--enable-pci"))
        .current_dir(directory)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(File::create(directory.join(VMM_ERRORS))?);
    end_with_this_thread(&mut command);
    command.spawn()
}

pub fn end_with_this_thread(command: &mut Command) {
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
}
