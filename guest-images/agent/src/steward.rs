//! Attends to the requests that are for a level itself, whatever else it is doing.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::process::ChildStdin;
use std::time::{Duration, SystemTime};
use std::{fs, thread};

use nestvm_protocol::sessions::{Frame, Sessions};
use nestvm_protocol::{Aside, Event, Receiver, Request, Sender, Surroundings};
use nix::sys::signal::Signal;
use rustix::time::{ClockId, clock_settime};

use crate::vm::{Counters, Vm};
use crate::{init, session, shutdown};

pub struct Steward {
    level: usize,
    events: Sender<Event>,
    sessions: Sessions,
    surroundings: Surroundings,
    /// These two are of the level's guest.
    keyboard: Option<ChildStdin>,
    counters: Option<Counters>,
}

impl Steward {
    pub fn new(level: usize, events: &Sender<Event>, surroundings: Surroundings) -> Self {
        Self {
            level,
            events: events.clone(),
            sessions: Sessions::default(),
            surroundings,
            keyboard: None,
            counters: None,
        }
    }

    pub fn with_guest(self, vm: &mut Vm) -> Self {
        Self {
            keyboard: vm.take_keyboard(),
            counters: Some(vm.counters()),
            ..self
        }
    }

    /// Returns the request if it is to go further.
    pub fn handle(&mut self, request: Request) -> Option<Request> {
        match request {
            Request::Aside { level, aside } if level == self.level => {
                if let Err(error) = self.attend_to(aside) {
                    eprintln!("cannot do as the host asks: {error}");
                }
                None
            }
            // Time passes alike at every level, so only an exact time is for all in any case.
            Request::Clock { now, tolerance } => {
                (catch_up_with(now, tolerance) || tolerance.is_zero()).then_some(request)
            }
            _ => Some(request),
        }
    }

    /// At the deepest level: works on a thread of its own, and returns the other requests.
    pub fn filter(mut self, mut requests: Receiver<Request>) -> io::Result<Receiver<Request>> {
        let (others, sender) = io::pipe()?;
        let sender = Sender::new(sender);
        thread::spawn(move || {
            while let Ok(Some(request)) = requests.receive() {
                match self.handle(request) {
                    None | Some(Request::Clock { .. }) => {}
                    // This fails once the work has ended.
                    Some(request) => drop(sender.send(&request)),
                }
            }
        });
        Ok(Receiver::new(others))
    }

    fn attend_to(&mut self, aside: Aside) -> io::Result<()> {
        match aside {
            Aside::Open(id) => {
                let (events, level) = (self.events.clone(), self.level);
                let send = move |frame| events.send(&Event::Session { level, id, frame });
                self.open(id, send.clone())
                    .or_else(|error| send(Frame::Close).and(Err(error)))
            }
            Aside::Session(id, frame) => {
                self.sessions.take(id, frame);
                Ok(())
            }
            Aside::EndPrograms => {
                if init::owns_level() {
                    shutdown::end_programs(&[Signal::SIGTERM]);
                }
                Ok(())
            }
            Aside::Break => fs::write("/proc/sysrq-trigger", "g"),
            Aside::Type(keys) => {
                (self.keyboard.iter_mut()).try_for_each(|it| it.write_all(&keys.0))
            }
        }
    }

    fn open(
        &self,
        id: u64,
        send: impl Fn(Frame) -> io::Result<()> + Send + Sync + 'static,
    ) -> io::Result<()> {
        let (ours, its) = UnixStream::pair()?;
        self.sessions.open(id, ours, send)?;
        let (level, surroundings) = (self.level, self.surroundings.clone());
        let counters = self.counters.clone();
        thread::Builder::new()
            .spawn(move || session::serve(level, &its, &surroundings, counters))?;
        Ok(())
    }
}

/// An emulator's clock counts instructions, so it falls behind whenever there is work.
fn catch_up_with(now: SystemTime, tolerance: Duration) -> bool {
    let lag = now.duration_since(SystemTime::now()).unwrap_or_default();
    let time = now
        .duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default();
    lag > tolerance
        && init::owns_level()
        && (time.try_into()).is_ok_and(|time| clock_settime(ClockId::Realtime, time).is_ok())
}
