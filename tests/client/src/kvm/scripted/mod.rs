//! A bare guest at EL1, whose two vCPUs follow a script and count their interrupts.

mod program;
mod script;
mod state;
mod threads;
mod vm;

use std::mem;

use anyhow::{Result, bail, ensure};
use nestvm_stats::TrapCounters;

use self::program::{
    DOUBLED_TIMER, EARLY_TIMER, ENDED, ENTRY, MARK, PAUSED, SCRIPTED_IMAGE, Step, WRONG_COUNT,
    record,
};
use self::threads::{Exit, Threads};
use self::vm::{VBAR_EL1, Vm};
use super::gic::Register::Redistributor;
use super::gic::{ISACTIVER, ISPENDR, TIMER};
use super::machine::{BLOCK, PC, Ram};
use super::registers::x;
use crate::hypervisor::{RAM, SERIAL};

pub use self::program::PRIORITY_MASK;
pub use self::script::{PRIORITY, Script};

const NEXT_STEP: u64 = x(19);

fn step_address(vcpu: usize, index: usize) -> u64 {
    RAM + BLOCK / 4 * (1 + vcpu as u64) + (index * size_of::<Step>()) as u64
}

pub struct Guest {
    vm: Vm,
    ram: Ram,
    script: Script,
    /// Those of the VMs that the guest has left.
    earlier_counters: TrapCounters,
}

impl Guest {
    pub fn new(mut script: Script) -> Result<Self> {
        script.end();
        let ram = Ram::new()?;
        ram.write(RAM, SCRIPTED_IMAGE);
        let vm = Vm::new(ram)?;
        for (index, vcpu) in vm.vcpus.iter().enumerate() {
            for (number, step) in script.steps[index].iter().enumerate() {
                ram.write(step_address(index, number), *step);
            }
            ram.fill(record(index), 1, 0);
            for (id, value) in [
                (PC, RAM + ENTRY),
                (VBAR_EL1, RAM),
                (x(9), SERIAL),
                (NEXT_STEP, step_address(index, 0)),
                (x(20), record(index)),
            ] {
                vcpu.set(id, value)?;
            }
        }
        let earlier_counters = TrapCounters::default();
        Ok(Self {
            vm,
            ram,
            script,
            earlier_counters,
        })
    }

    /// Follows the script to its end, in a new VM after each pause, and checks the counts.
    pub fn run(&mut self) -> Result<()> {
        loop {
            let threads = Threads::start(mem::take(&mut self.vm.vcpus), libc::SCHED_OTHER);
            threads.wait();
            let exits = self.stop(threads)?;
            if exits.contains(&Some(PAUSED)) {
                self.migrate()?;
            } else if exits == [Some(ENDED); 2] {
                return self.check_counts();
            } else {
                bail!("the guest is stuck: {}", self.whereabouts()?);
            }
        }
    }

    /// Follows the script for as long as `work` takes, on threads with that scheduling policy.
    pub fn run_beside<T>(&mut self, policy: i32, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let threads = Threads::start(mem::take(&mut self.vm.vcpus), policy);
        let has_started = |vcpu| self.ram.read(record(vcpu) + MARK) > 0;
        threads.wait_until(|| has_started(0) && has_started(1));
        let result = work();
        let exits = self.stop(threads)?;
        ensure!(exits == [None; 2], "the script has ended too soon");
        result
    }

    fn stop(&mut self, threads: Threads) -> Result<Vec<Exit>> {
        let exits;
        (self.vm.vcpus, exits) = threads.stop()?;
        for (vcpu, exit) in exits.iter().enumerate() {
            let fault = match *exit {
                None | Some(ENDED | PAUSED) => continue,
                Some(WRONG_COUNT) => "finds a wrong count",
                Some(EARLY_TIMER) => "gets its timer early",
                Some(DOUBLED_TIMER) => "gets its timer twice",
                Some(_) => "takes a stray exception",
            };
            bail!("vCPU {vcpu} {fault}: {}", self.whereabouts()?);
        }
        Ok(exits)
    }

    fn migrate(&mut self) -> Result<()> {
        let new = Vm::new(self.ram)?;
        state::copy(&self.vm, &new)?;
        self.earlier_counters.add(&self.vm.counters()?);
        self.vm = new;
        Ok(())
    }

    pub fn taken(&self, vcpu: usize, intid: usize) -> u64 {
        self.ram.read(record(vcpu) + intid as u64 * 8)
    }

    pub fn check_counts(&self) -> Result<()> {
        for (vcpu, counts) in self.script.due.iter().enumerate() {
            for (intid, due) in counts.iter().enumerate() {
                let taken = self.taken(vcpu, intid);
                ensure!(
                    taken == u64::from(*due),
                    "vCPU {vcpu} has taken interrupt {intid} {taken} times, not {due}"
                );
            }
        }
        Ok(())
    }

    fn whereabouts(&self) -> Result<String> {
        let mut text = String::new();
        for (index, vcpu) in self.vm.vcpus.iter().enumerate() {
            let bytes = usize::try_from(vcpu.get(NEXT_STEP)? - step_address(index, 0))?;
            let number = (bytes / size_of::<Step>()).saturating_sub(1);
            let step = self.script.steps[index][number];
            let taken = Vec::from_iter((0..16).chain([TIMER]).map(|it| self.taken(index, it)));
            let read = |offset| self.vm.gic.get(Redistributor(index, offset));
            let (pending, active) = (read(ISPENDR)?, read(ISACTIVER)?);
            text += &format!(
                "\nvCPU {index} is at step {number}, {step:x?}. It has taken {taken:?}; \
                 {pending:#x} is pending and {active:#x} active."
            );
        }
        Ok(text)
    }

    pub fn counters(&self) -> Result<TrapCounters> {
        let mut counters = self.vm.counters()?;
        counters.add(&self.earlier_counters);
        Ok(counters)
    }

    /// Prints how much of the guest's work this kernel has had to do itself.
    pub fn report(&self) -> Result<()> {
        let counters = self.counters()?;
        let timers = self.taken(0, TIMER) + self.taken(1, TIMER);
        print!("sgis={} timers={timers}", self.script.sgi_writes);
        for (name, counts) in [
            ("ICC_SGI1R_EL1", &counters.by_sysreg),
            ("IRQ", &counters.by_class),
            ("permit_adopted", &counters.events),
            ("wfi_pass_entries", &counters.events),
        ] {
            print!(" {name}={}", counts.get(name).unwrap_or(&0));
        }
        println!();
        Ok(())
    }
}
