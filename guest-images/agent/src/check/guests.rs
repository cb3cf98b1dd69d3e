//! A hypervisor's guests during a check: the main one, and perhaps a sibling.

use std::fs;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result, ensure};
use nestvm_protocol::check::{CheckEvent, Counts, Finding, FpCheck, Machine};
use nestvm_protocol::{
    Attachments, Chunk, ChunkReader, Event, Guest, Plan, Receiver, Request, Sender, Switches,
};
use rustix::thread::Pid;

use super::cpus::Cpus;
use super::input::Input;
use crate::hypervisor;
use crate::switches::Switchboard;
use crate::vm::Vm;

/// KVM's statistics that a report shows. A stock kernel has none of them.
const REPORTED_EVENTS: [&str; 4] = [
    "nested_eret",
    "nested_exception",
    "fp_save",
    "fp_save_skipped",
];

/// Shown only where there are any.
const DIRECT_LPIS: &str = "direct_lpi_taken";

/// How the VMM names the thread of each vCPU, before its number.
const VCPU_THREAD: &str = "fc_vcpu ";

const PANIC: &str = "Kernel panic";
const LONGEST_LINE: u64 = 1024;

struct Hosted {
    machine: Machine,
    vm: Vm,
    down: Sender<Request>,
    board: Switchboard,
    vcpu_threads: Vec<(usize, Pid)>,
}

/// The main guest comes first. The deepest level and the siblings have none.
pub struct Guests {
    hosted: Vec<Hosted>,
    on: Switches,
    always_on: Switches,
    random: fastrand::Rng,
}

impl Guests {
    pub fn boot(
        plan: &Plan,
        check: &FpCheck,
        directory: &Path,
        events: &Sender<Event>,
        inbox: &mpsc::Sender<Input>,
    ) -> Result<Self> {
        let mut hosted = Vec::new();
        if let Some((guest, main_plan)) = plan.next() {
            hosted.push(Hosted::boot(guest, &main_plan, directory, events, inbox)?);
            if let Some(sibling) = check.siblings.get(&main_plan.level) {
                let sibling = Guest {
                    config: sibling.clone(),
                    ..guest.clone()
                };
                let check = FpCheck {
                    is_sibling: true,
                    ..check.clone()
                };
                let mut attachments = Attachments::default();
                attachments.resources.scratch_disk = true;
                let plan = Plan {
                    attachments,
                    guests: Vec::new(),
                    check: Some(check),
                    ..main_plan
                };
                hosted.push(Hosted::boot(&sibling, &plan, directory, events, inbox)?);
            }
        }
        Ok(Self {
            hosted,
            on: Switches::new(),
            always_on: check.always_on.clone(),
            random: fastrand::Rng::with_seed(plan.level as u64),
        })
    }

    pub fn count(&self) -> usize {
        self.hosted.len()
    }

    pub fn resume(&self) {
        for guest in &self.hosted {
            // A guest that has gone is reported by the other direction.
            let _ = guest.down.send(&Request::Resume);
        }
    }

    pub fn switches(&self) -> Switches {
        let main = self.hosted.first();
        main.map(|main| main.board.names()).unwrap_or_default()
    }

    pub fn set(&mut self, on: Switches) -> Result<()> {
        for guest in &self.hosted {
            guest.board.set(&(&on | &self.always_on))?;
        }
        self.on = on;
        Ok(())
    }

    /// Changes the switches to another combination, if there are any.
    pub fn flip(&mut self) -> Result<bool> {
        let all = self.switches();
        while !all.is_empty() {
            let on: Switches = all.iter().filter(|_| self.random.bool()).cloned().collect();
            if on != self.on {
                return self.set(on).map(|()| true);
            }
        }
        Ok(false)
    }

    /// Puts every guest's first vCPU on the CPU at `home`, and its others on those that follow.
    /// Returns the number of vCPUs.
    pub fn pin(&self, cpus: &Cpus, home: usize) -> u64 {
        let mut pinned = 0;
        for (index, thread) in self.hosted.iter().flat_map(|guest| &guest.vcpu_threads) {
            // A guest that has gone is reported by its link.
            pinned += u64::from(cpus.pin(Some(*thread), home + index).is_ok());
        }
        pinned
    }

    /// KVM's counts for the main guest, if this kernel keeps them.
    pub fn kvm_counts(&self) -> Result<Counts> {
        let Some(main) = self.hosted.first() else {
            return Ok(Counts::new());
        };
        let counters = main.vm.counters().read()?;
        let count = |name: &str| (name.into(), counters.events.get(name).copied().unwrap_or(0));
        let kept = REPORTED_EVENTS.into_iter().filter(|_| counters.complete);
        let direct = counters
            .events
            .contains_key(DIRECT_LPIS)
            .then_some(DIRECT_LPIS);
        Ok(kept.chain(direct).map(count).collect())
    }

    /// Says how a guest whose link has closed ended.
    pub fn bury(&mut self, machine: Machine) -> Result<String> {
        let index = (self.hosted.iter()).position(|guest| guest.machine == machine);
        let guest = self.hosted.remove(index.context("a guest ended twice")?);
        Ok(guest.vm.wait()?.to_string())
    }
}

impl Hosted {
    fn boot(
        guest: &Guest,
        plan: &Plan,
        directory: &Path,
        events: &Sender<Event>,
        inbox: &mpsc::Sender<Input>,
    ) -> Result<Self> {
        let machine = plan.machine();
        let console = match machine.sibling {
            true => sibling_console(machine, events.clone())?,
            false => events.clone(),
        };
        let (vm, link) = Vm::boot(guest, plan, directory, &console)?;
        let down = Sender::new(link.try_clone()?);
        let mut up = Receiver::new(link);
        let (mut board, mut vcpu_threads) = Default::default();
        if let Some(first) = up.receive()? {
            vcpu_threads = find_vcpu_threads(vm.pid())?;
            // To nestvm, a level is its main guest.
            if machine.sibling {
                board = Switchboard::of_vm(vm.pid()).unwrap_or_default();
            } else {
                board = hypervisor::announce(&vm, guest, plan.level - 1, events)?;
                events.send(&first)?;
            }
        }

        let (events, inbox) = (events.clone(), inbox.clone());
        thread::spawn(move || {
            while let Ok(Some(event)) = up.receive() {
                match event {
                    Event::Check(CheckEvent::Ready) => drop(inbox.send(Input::GuestReady)),
                    event => drop(events.send(&event)),
                }
            }
            let _ = inbox.send(Input::GuestGone(machine));
        });
        Ok(Self {
            machine,
            vm,
            down,
            board,
            vcpu_threads,
        })
    }
}

/// A sibling shares its level's log, so its lines are marked, and its panic is reported as its own.
fn sibling_console(machine: Machine, events: Sender<Event>) -> Result<Sender<Event>> {
    let (reader, writer) = io::pipe()?;
    let mut console = Receiver::new(reader);
    let output = ChunkReader::new(move || match console.receive()? {
        Some(Event::Console { bytes, .. }) => Ok(Chunk(bytes)),
        _ => Ok(Chunk::default()),
    });
    thread::spawn(move || {
        let mut output = BufReader::new(output);
        let mut line = Vec::new();
        while (&mut output)
            .take(LONGEST_LINE)
            .read_until(b'\n', &mut line)?
            > 0
        {
            let text = String::from_utf8_lossy(&line);
            let (level, bytes) = (machine.level, format!("sibling: {text}").into());
            events.send(&Event::Console { level, bytes })?;
            if let Some(start) = text.find(PANIC) {
                let finding = Finding::Stopped(text[start..].trim_end().into());
                events.send(&Event::Check(CheckEvent::Found(machine, finding)))?;
            }
            line.clear();
        }
        io::Result::Ok(())
    });
    Ok(Sender::new(writer))
}

fn find_vcpu_threads(vmm: u32) -> Result<Vec<(usize, Pid)>> {
    let vcpu = |task: fs::DirEntry| {
        let name = fs::read_to_string(task.path().join("comm")).ok()?;
        let index = name.trim().strip_prefix(VCPU_THREAD)?.parse().ok()?;
        let id = task.file_name().to_str()?.parse().ok()?;
        Some((index, Pid::from_raw(id)?))
    };
    let tasks = fs::read_dir(format!("/proc/{vmm}/task"))?;
    let threads: Vec<_> = tasks.flatten().filter_map(vcpu).collect();
    ensure!(!threads.is_empty(), "cannot find the VMM's vCPU threads");
    Ok(threads)
}
