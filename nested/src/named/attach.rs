//! Counts a running stack's traps while a command runs on this machine.

use std::ffi::OsString;
use std::io;
use std::process::{Child, Command, ExitStatus};

use anyhow::{Context, Result, ensure};
use nestvm_protocol::{Count, Event, MARKS, Measurement, Readings, Request};

use super::description::Description;
use super::home::Home;
use super::name::Name;
use super::session::{ClockUse, Session};
use crate::options::Depth;
use crate::results::Run;
use crate::stack::Conversation;

pub struct Attached {
    pub description: Description,
    name: Name,
    /// One for each hypervisor, L0 first.
    counters: Vec<Session>,
}

impl Attached {
    /// Call this before the command has had any effect, as for [`Session::open`].
    pub fn to(name: &Name) -> Result<Self> {
        let counters = Session::with_each_hypervisor(name)?;
        Ok(Self {
            description: Home::of(name)?.description()?,
            name: name.clone(),
            counters,
        })
    }

    pub fn measure(&mut self, command: &[OsString], ops: u64) -> Result<Run> {
        Ok(self.count(command, ops, |child| Ok(child.wait()?))?.0)
    }

    /// `observe` sees the trap log, the symbols, and then the window's end.
    pub fn profile(
        &mut self,
        command: &[OsString],
        ops: u64,
        mut observe: impl FnMut(&Event) -> Result<()>,
    ) -> Result<Run> {
        let open = |level| Session::open(&self.name, Some(Depth(level)), ClockUse::None);
        let mut levels = (0..=self.counters.len())
            .map(open)
            .collect::<Result<Vec<_>>>()?;
        let (log, guests) = levels.split_first_mut().context("the stack has no level")?;
        for guest in &mut *guests {
            ask(guest, &Request::WatchPrograms, &Event::Ready, &mut observe)?;
        }
        ask(log, &Request::LogTraps, &Event::Ready, &mut observe)?;

        let (run, readings) = self.count(command, ops, |child| {
            loop {
                log.poll()?.iter().try_for_each(&mut observe)?;
                if let Some(status) = child.try_wait()? {
                    return Ok(status);
                }
            }
        })?;

        // Only traps after the window can tell that its last ones were lost.
        for guest in &mut *guests {
            ask(guest, &Request::Resume, &Event::Ready, &mut observe)?;
        }
        for level in &mut levels {
            ask(level, &Request::Resume, &Event::Finished, &mut observe)?;
        }
        observe(&Event::Measured(Box::new(Measurement {
            readings,
            ..Default::default()
        })))?;
        Ok(run)
    }

    /// A level's own reading causes traps above it, so L0 is read last before and first after.
    fn count(
        &mut self,
        command: &[OsString],
        ops: u64,
        wait: impl FnOnce(&mut Child) -> Result<ExitStatus>,
    ) -> Result<(Run, Readings)> {
        let before = self.counters.iter_mut().rev().map(Session::count);
        let mut before = before.collect::<Result<Vec<Count>>>()?;
        before.reverse();
        let program = command[0].display();
        // Standard output is for the result.
        let child = Command::new(&command[0])
            .args(&command[1..])
            .stdout(io::stderr())
            .spawn();
        let mut child = child.with_context(|| {
            format!("cannot start {program} on this machine; for a program in the stack, write `-- nestvm exec {} -- {program}`", self.name)
        })?;
        let status = wait(&mut child).inspect_err(|_| drop(child.kill()))?;
        ensure!(status.success(), "{program} ended with {status}");
        let after = (self.counters.iter_mut().map(Session::count)).collect::<Result<Vec<_>>>()?;

        let readings = Readings {
            hertz: after[0].hertz,
            window: before[0].ticks..after[0].ticks,
            typical: None,
        };
        let marks = before.into_iter().zip(after).map(|(before, after)| {
            // These marks cost nothing.
            [vec![before.counters; MARKS - 1], vec![after.counters]].concat()
        });
        let mut run = self.description.run.clone();
        run.count(&Vec::from_iter(marks), ops);
        let ticks = readings.window.end.saturating_sub(readings.window.start);
        run.ns_per_op = ticks as f64 * 1e9 / readings.hertz as f64 / ops as f64;
        run.key.ops = ops;
        run.key.command = Some(shell_words::join(
            command.iter().map(|word| word.to_string_lossy()),
        ));
        Ok((run, readings))
    }
}

/// Passes on all that comes before `last`.
fn ask(
    session: &mut Session,
    request: &Request,
    last: &Event,
    observe: &mut impl FnMut(&Event) -> Result<()>,
) -> Result<()> {
    // If this fails, the answer says why.
    let _ = session.requests().send(request);
    loop {
        match session.next()? {
            event if event == *last => return Ok(()),
            event if event.is_for_profile() && session.may_send(&event) => observe(&event)?,
            _ => return Err(session.out_of_turn()),
        }
    }
}
