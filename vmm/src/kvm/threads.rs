//! Runs each vCPU on a thread of its own, and stops them all when one ends.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::{io, ptr};

use anyhow::{Context, Result};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EventFd};
use vmm_sys_util::signal::{Killable, SIGRTMIN, register_signal_handler};

use super::vcpu::{Stop, Vcpu};
use crate::devices::bus::Bus;
use crate::events::{EventLoop, EventSet, Handler, Watcher, lock};

thread_local! {
    /// The flag of the vCPU that this thread runs, if any.
    static IMMEDIATE_EXIT: Cell<*mut u8> = const { Cell::new(ptr::null_mut()) };
}

/// A signal ends a `KVM_RUN` in progress. The flag ends one that is about to start.
extern "C" fn on_kick(_: c_int, _: *mut libc::siginfo_t, _: *mut c_void) {
    let flag = IMMEDIATE_EXIT.get();
    if !flag.is_null() {
        // SAFETY: the pointer is set only while this thread owns the vCPU that it points into.
        unsafe { flag.write_volatile(1) };
    }
}

/// Wakes the event loop when a vCPU has ended.
struct Ending(EventFd);

impl Ending {
    fn new(watcher: Watcher) -> io::Result<Self> {
        let event = EventFd::new(EFD_CLOEXEC)?;
        watcher.add(&event, 0, EventSet::IN)?;
        Ok(Self(event))
    }
}

impl Handler for Ending {
    fn handle(&mut self, _: u32, _: EventSet) {}
}

struct Shared {
    bus: Bus,
    stopping: AtomicBool,
    ending: Arc<Mutex<Ending>>,
}

impl Shared {
    fn drive(&self, mut vcpu: Vcpu) -> Result<()> {
        let flag = vcpu.immediate_exit_flag();
        IMMEDIATE_EXIT.set(flag);
        let mut outcome = Ok(Stop::Interrupted);
        while matches!(outcome, Ok(Stop::Interrupted)) {
            // SAFETY: `vcpu` is alive, and only this thread writes its flag.
            unsafe { flag.write_volatile(0) };
            if self.stopping.load(Ordering::SeqCst) {
                break;
            }
            outcome = vcpu.run(&self.bus);
        }
        IMMEDIATE_EXIT.set(ptr::null_mut());
        self.stopping.store(true, Ordering::SeqCst);
        lock(&self.ending).0.write(1)?;
        outcome.map(drop)
    }
}

pub struct VcpuThreads {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<Result<()>>>,
}

impl VcpuThreads {
    pub fn spawn(vcpus: Vec<Vcpu>, bus: Bus, events: &mut EventLoop) -> Result<Self> {
        register_signal_handler(SIGRTMIN(), on_kick).context("cannot handle signals")?;
        let mut this = Self {
            shared: Arc::new(Shared {
                bus,
                stopping: AtomicBool::new(false),
                ending: events.add(Ending::new).context("cannot watch the vCPUs")?,
            }),
            threads: Vec::new(),
        };
        for vcpu in vcpus {
            let shared = this.shared.clone();
            let thread = thread::Builder::new().name(format!("vcpu {}", vcpu.index));
            let thread = thread.spawn(move || shared.drive(vcpu));
            this.threads
                .push(thread.context("cannot start a vCPU's thread")?);
        }
        Ok(this)
    }

    /// Serves host events until a vCPU ends, and returns the first failure, if there was one.
    pub fn wait(mut self, events: &EventLoop) -> Result<()> {
        while !self.shared.stopping.load(Ordering::SeqCst) {
            events.turn(-1).context("cannot wait for events")?;
        }
        self.stop()
    }

    fn stop(&mut self) -> Result<()> {
        self.shared.stopping.store(true, Ordering::SeqCst);
        for thread in &self.threads {
            // This fails only for a thread that has already ended.
            let _ = thread.kill(SIGRTMIN());
        }
        let outcomes = self
            .threads
            .drain(..)
            .map(|thread| thread.join().expect("a vCPU panicked"));
        outcomes.collect::<Vec<_>>().into_iter().collect()
    }
}

impl Drop for VcpuThreads {
    fn drop(&mut self) {
        // Threads are left only if an earlier error is already on its way to the user.
        let _ = self.stop();
    }
}
