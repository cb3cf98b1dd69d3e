//! The process that holds a whole stack.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Child;

use anyhow::{Context, Result};
use nestvm_protocol::{Request, Sender, write_initrd};
use rustix::io::Errno;
use rustix::process::{
    Pid, Signal, WaitOptions, getpid, kill_process_group, set_child_subreaper,
    set_parent_process_death_signal, waitpgid,
};
use tempfile::TempDir;

use super::{Host, emulator, kvm};
use crate::stack::Launch;

const ERRORS: &str = "errors";

/// Dropping it ends every level and removes every temporary file.
pub struct HostProcess {
    host: Host,
    child: Child,
    directory: TempDir,
}

impl HostProcess {
    /// Starts L0 on its plan and then on `requests`, and returns the link to its agent.
    ///
    /// The process also dies with the calling thread.
    pub fn start(
        launch: &Launch,
        requests: &[Request],
        console: &Path,
    ) -> Result<(Self, UnixStream)> {
        let directory = tempfile::Builder::new().prefix("nestvm-").tempdir()?;
        let (link, far_end) = UnixStream::pair()?;
        let errors = File::create(directory.path().join(ERRORS))?;
        let mut command = match &launch.emulated_kernel {
            Some(kernel) => {
                // Requests that arrive in the initrd arrive at the same instruction every time.
                let initrd = directory.path().join("initrd");
                write_initrd(&initrd, &launch.plan, requests)
                    .with_context(|| format!("cannot write {}", initrd.display()))?;
                let mut command = emulator::command(&emulator::Machine {
                    level: &launch.levels[0],
                    kernel,
                    initrd: &initrd,
                    console,
                    attachments: &launch.plan.attachments,
                    published: &launch.published,
                    repeatable: launch.repeatable,
                    clock_shift: launch.clock_shift,
                });
                command.stdout(errors.try_clone()?);
                command
            }
            None => {
                if let Some(network) = launch.plan.attachments.network {
                    launch
                        .published
                        .iter()
                        .try_for_each(|port| port.relay_to(network.deepest()))?;
                }
                // The agent's VMM then becomes our child when the agent dies, and can be waited for.
                set_child_subreaper(Some(getpid()))?;
                let mut command = kvm::command(&launch.agent, directory.path());
                command.stdout(OwnedFd::from(far_end.try_clone()?));
                command
            }
        };
        // In a group of its own, it misses Ctrl-C, so nestvm can say what was interrupted.
        command
            .stdin(OwnedFd::from(far_end))
            .stderr(errors)
            .process_group(0);
        // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let child = command
            .spawn()
            .with_context(|| format!("cannot start {}", command.get_program().display()))?;
        drop(command);

        let host = launch.reach.host;
        let process = Self {
            host,
            child,
            directory,
        };
        if host == Host::Kvm {
            let sender = Sender::new(link.try_clone()?);
            sender.send(&Request::Start(launch.plan.clone()))?;
            requests
                .iter()
                .try_for_each(|request| sender.send(request))?;
        }
        Ok((process, link))
    }

    /// Says why the link has closed.
    pub fn cause_of_death(&mut self) -> Result<String> {
        let status = self.child.wait()?;
        let errors = fs::read(self.directory.path().join(ERRORS))?;
        let name = if self.host == Host::Kvm {
            "its agent"
        } else {
            "the emulator"
        };
        Ok(match String::from_utf8_lossy(&errors).trim() {
            "" if status.success() => "it powered off or rebooted".into(),
            "" => format!("{name} ended with {status}"),
            errors => errors.into(),
        })
    }
}

impl Drop for HostProcess {
    fn drop(&mut self) {
        let group = Pid::from_child(&self.child);
        // Fails only if the group is gone already.
        let _ = kill_process_group(group, Signal::KILL);
        // A VMM holds its disks and its TAP until it has finished dying.
        while matches!(
            waitpgid(group, WaitOptions::empty()),
            Ok(_) | Err(Errno::INTR)
        ) {}
    }
}
