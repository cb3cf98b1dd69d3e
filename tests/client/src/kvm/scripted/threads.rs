//! Runs each vCPU on the processor with its own number, until it exits or is stopped.

use std::os::unix::thread::JoinHandleExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, bail};
use kvm_ioctls::VcpuExit;

use super::program::ENDED;
use crate::hypervisor::SERIAL;
use crate::kvm::cpus;
use crate::kvm::machine::Vcpu;

/// Only ends a guest that waits for a lost interrupt.
const PATIENCE: Duration = Duration::from_secs(10);
const POLLING: Duration = Duration::from_millis(2);

/// What the guest has said, or `None` if it was stopped.
pub type Exit = Option<u8>;

pub struct Threads {
    handles: Vec<JoinHandle<Result<(Vcpu, Exit)>>>,
    /// Whether each thread that is done has come to the end of its script.
    endings: Receiver<bool>,
    must_stop: Arc<AtomicBool>,
}

fn run(vcpu: &mut Vcpu, must_stop: &AtomicBool) -> Result<Exit> {
    while !must_stop.load(Ordering::SeqCst) {
        match vcpu.fd.run() {
            Ok(VcpuExit::MmioWrite(SERIAL, &[why])) => {
                vcpu.finish_write();
                return Ok(Some(why));
            }
            Err(error) if error.errno() == libc::EINTR => {}
            other => bail!("the vCPU has stopped with {other:x?}"),
        }
    }
    Ok(None)
}

impl Threads {
    pub fn start(vcpus: Vec<Vcpu>, policy: i32) -> Self {
        let must_stop = Arc::new(AtomicBool::new(false));
        let (sender, endings) = mpsc::channel();
        let spawn = |(cpu, mut vcpu)| {
            let (sender, must_stop) = (sender.clone(), must_stop.clone());
            thread::spawn(move || {
                let placed = cpus::pin(cpu).and_then(|()| cpus::set_policy(policy));
                let exit = placed.and_then(|()| run(&mut vcpu, &must_stop));
                sender.send(matches!(exit, Ok(Some(ENDED))))?;
                Ok((vcpu, exit?))
            })
        };
        let handles = vcpus.into_iter().enumerate().map(spawn).collect();
        Self {
            handles,
            endings,
            must_stop,
        }
    }

    /// Until both vCPUs have ended, one has exited for another reason, or patience runs out.
    pub fn wait(&self) {
        for _ in &self.handles {
            if self.endings.recv_timeout(PATIENCE) != Ok(true) {
                return;
            }
        }
    }

    /// Until the condition holds, or a vCPU has exited.
    pub fn wait_until(&self, condition: impl Fn() -> bool) {
        while !condition() && !self.handles.iter().any(JoinHandle::is_finished) {
            thread::sleep(POLLING);
        }
    }

    pub fn stop(self) -> Result<(Vec<Vcpu>, Vec<Exit>)> {
        self.must_stop.store(true, Ordering::SeqCst);
        for handle in &self.handles {
            // A signal that comes just before `KVM_RUN` is lost.
            while !handle.is_finished() {
                // SAFETY: the thread has not been joined, so its ID is valid.
                unsafe { cpus::interrupt(handle.as_pthread_t()) };
                thread::sleep(POLLING);
            }
        }
        let join = |handle: JoinHandle<_>| handle.join().expect("a vCPU's thread panicked");
        self.handles.into_iter().map(join).collect()
    }
}
