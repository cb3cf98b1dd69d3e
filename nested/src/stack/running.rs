//! A stack that has been started.

use std::io::PipeWriter;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use nestvm_protocol::{End, Event, Request, Shutdown, Switches};

use super::clock;
use super::console::{ConsoleLogs, PANIC};
use super::conversation::{Conversation, Heard, Line};
use super::launch::Launch;
use super::out_of_memory::MemorySizes;
use super::storage::Storage;
use super::values::Kernel;
use crate::host::HostProcess;
use crate::progress::{Progress, printable};
use crate::stop::{self, Stop};

/// How long a panicking kernel may go on printing. At L3 a backtrace takes minutes.
const PANIC_GRACE: Duration = Duration::from_secs(15);

const PANIC_PAUSE: Duration = Duration::from_secs(3);

/// Twice as long as an emulated L3 takes to boot.
const OVERDUE: Duration = Duration::from_mins(1);

/// The deepest level ended on purpose, and the disks are flushed.
#[derive(Debug, thiserror::Error)]
#[error("L{level} {how} before its work was done")]
pub struct GuestShutDown {
    pub level: usize,
    pub how: Shutdown,
}

struct Panic {
    level: usize,
    began: Instant,
    latest: Instant,
}

/// Dropping it ends every level.
pub struct Stack {
    process: HostProcess,
    line: Line,
    logs: ConsoleLogs,
    progress: Progress,
    depth: usize,
    storage: Storage,
    memory: MemorySizes,
    started: Instant,
    timeout: Option<Duration>,
    panic: Option<Panic>,
    /// For each level, whether its kernel is a file of the user's.
    is_foreign: Vec<bool>,
    /// When the latest level came up, until the next has been called overdue.
    waiting_since: Option<Instant>,
    /// It can happen once only, since the levels below lose it too.
    first_without_sve: Option<usize>,
    /// Likewise.
    fell_back_at: Option<usize>,
    kernels: Vec<String>,
    switches: Vec<Result<Switches, String>>,
}

impl Stack {
    /// Returns once the deepest level is up. It then carries out `requests`.
    pub fn boot(launch: &Launch, requests: &[Request]) -> Result<Self> {
        let mut stack = Self::start(launch, requests)?;
        while stack.kernels.len() <= stack.depth {
            if stack.poll()?.is_some() {
                return Err(stack.out_of_turn());
            }
        }
        if launch.host.keeps_time {
            // A broken link has a better explanation on its way up.
            let _ = clock::set_right(&stack.requests());
            if launch.host.emulated.is_some() {
                clock::keep_right(stack.requests());
            }
        }
        Ok(stack)
    }

    /// Returns at once, for work whose events can arrive while levels are still booting.
    pub fn start(launch: &Launch, requests: &[Request]) -> Result<Self> {
        stop::check()?;
        let depth = launch.depth();
        if let Some(changes) = &launch.passing_changes {
            nestvm_images::blank_changes(&changes.path())?;
        }
        launch.warn_of_shared_processors();
        let logs = ConsoleLogs::create(launch.logs.as_deref(), &launch.cache, depth)?;
        let (process, link) = HostProcess::start(&launch.host, requests, &logs.path(0))?;
        Ok(Self {
            process,
            line: Line::new(link)?,
            logs,
            progress: launch.progress.clone(),
            depth,
            storage: Storage::of(&launch.host),
            memory: MemorySizes::of(launch),
            started: Instant::now(),
            timeout: launch.timeout,
            panic: None,
            is_foreign: launch
                .levels
                .iter()
                .map(|level| matches!(level.kernel, Kernel::Image(_)))
                .collect(),
            waiting_since: Some(Instant::now()),
            first_without_sve: None,
            fell_back_at: None,
            kernels: Vec::new(),
            switches: Vec::new(),
        })
    }

    /// From now on, the stack may run for as long as it likes.
    pub fn lift_timeout(&mut self) {
        self.timeout = None;
    }

    /// A level's console log, which lasts as long as the stack.
    pub fn log(&self, level: usize) -> PathBuf {
        self.logs.path(level)
    }

    /// The input of L0's console, if L0 is debugged.
    pub fn take_keyboard(&mut self) -> Option<PipeWriter> {
        self.process.take_keyboard()
    }

    /// Each level's kernel release, L0 first.
    pub fn kernels(&self) -> &[String] {
        &self.kernels
    }

    /// Whether SVE was kept from a level's main guest, to spare a kernel above it.
    pub fn withholds_sve_from(&self, level: usize) -> bool {
        self.first_without_sve.is_some_and(|first| level >= first)
    }

    /// The first hypervisor that relays I/O although it was to be direct.
    pub fn fell_back_at(&self) -> Option<usize> {
        self.fell_back_at
    }

    /// Whether a hypervisor has the kernel series' switches.
    pub fn is_switchable(&self, level: usize) -> bool {
        self.switches.get(level).is_some_and(Result::is_ok)
    }

    /// Tells the user of each hypervisor that will not do as `wanted` says.
    pub fn warn_of_missing_switches(&self, wanted: &Switches) {
        for (level, switches) in self.switches.iter().enumerate() {
            match switches {
                Err(cause) => self.progress.warn(format_args!(
                    "cannot switch the elision at L{level}: {}",
                    printable(cause)
                )),
                Ok(present) => wanted.difference(present).for_each(|name| {
                    self.progress
                        .warn(format_args!("L{level}'s kernel has no switch {name}"));
                }),
            }
        }
    }

    /// A kernel that has panicked prints without a pause, and then stops by itself. After a pause,
    /// the words were therefore someone else's, such as a guest of the user's own.
    fn watch_for_panic(&mut self, level: usize, announced: bool) -> Result<()> {
        let now = Instant::now();
        self.panic.take_if(|panic| now - panic.latest > PANIC_PAUSE);
        if announced {
            self.panic.get_or_insert(Panic {
                level,
                began: now,
                latest: now,
            });
        }
        if let Some(panic) = self.panic.as_mut().filter(|panic| panic.level == level) {
            panic.latest = now;
            if now - panic.began > PANIC_GRACE {
                return Err(self.failure(level, "its kernel panicked"));
            }
        }
        Ok(())
    }

    /// An `Image` without an EFI stub does not state its length, so only booting shows it whole.
    fn advice_on_silence(&self) -> Option<String> {
        let level = self.kernels.len();
        self.is_foreign.get(level)?.then(|| {
            format!(
                "L{level} has not come up, so its kernel may be truncated or lack a driver; \
                 --boot-args loglevel=7 shows in its console log how far it gets"
            )
        })
    }

    fn ended(&mut self, level: usize, end: End) -> anyhow::Error {
        // Whatever a level made of it, the emulator knows the cause.
        let end = match self.process.lost_write() {
            Ok(lost) => lost.map_or(end, End::LostWrite),
            Err(error) => return error,
        };
        let how = match &end {
            End::LostWrite(lost) => return self.storage.loss_on_disk(lost),
            End::LostInShare { share, cause } => return self.storage.loss_in_share(*share, cause),
            _ if self.logs.last_words(level).is_some() => None,
            End::ShutDown(how) => Some(*how),
            End::Failed(_) => self.logs.shutdown(level),
        };
        let Some(how) = how else {
            return self.failure(level, &end.to_string());
        };
        if level < self.depth || self.kernels.len() <= level {
            return self.failure(level, &End::ShutDown(how).to_string());
        }
        // A guest's hypervisor has done this, but L0 has none.
        let flushed = self.storage.flush();
        flushed.err().unwrap_or(GuestShutDown { level, how }.into())
    }

    fn failure(&mut self, level: usize, cause: &str) -> anyhow::Error {
        let cause = printable(&self.logs.last_words(level).unwrap_or(cause.into()));
        let subject = match cause.contains("Attempted to kill init") {
            true => "its init ended: ",
            false => "",
        };
        let (level, words) = (self.memory).blame(&self.logs, level, format!("{subject}{cause}"));
        anyhow!("L{level} failed: {words}{}", self.keep_logs(level))
    }

    fn keep_logs(&mut self, level: usize) -> String {
        format!("\n  its console log: {}", self.kept_log(level).display())
    }

    /// A level's console log, which will now outlive the stack.
    pub fn kept_log(&mut self, level: usize) -> PathBuf {
        self.logs.keep();
        self.logs.path(level)
    }

    pub fn panic_message(&self, level: usize) -> Option<String> {
        let words = self.logs.last_words(level);
        words.filter(|words| words.starts_with(PANIC))
    }
}

impl Conversation for Stack {
    fn line(&mut self) -> &mut Line {
        &mut self.line
    }

    fn poll(&mut self) -> Result<Option<Event>> {
        self.check()?;
        match self.process.poll() {
            Some(End::LostWrite(lost)) => return Err(self.storage.loss_on_disk(&lost)),
            Some(end) => return Err(self.ended(0, end)),
            None => {}
        }
        let event = match self.line.listen()? {
            Heard::Event(event) => *event.context("L0 sent a broken message")?,
            Heard::Nothing => {
                if !self.kernels.is_empty() {
                    self.process.nudge();
                }
                return match self.logs.end_of_l0()? {
                    Some(end) => Err(self.ended(0, end)),
                    None => Ok(None),
                };
            }
            Heard::Hangup => {
                let end = End::Failed(self.process.cause_of_death()?);
                return Err(self.ended(0, end));
            }
        };
        match event {
            Event::Up { level, kernel } if level == self.kernels.len() && level <= self.depth => {
                let (kernel, seconds) = (printable(&kernel), self.started.elapsed().as_secs_f64());
                self.progress.say(format_args!(
                    "L{level} is up after {seconds:.1} s (Linux {kernel})"
                ));
                self.kernels.push(kernel);
                self.waiting_since = Some(Instant::now());
            }
            Event::Switchable { level, switches }
                if level == self.switches.len() && level < self.depth =>
            {
                self.switches.push(switches);
            }
            Event::SveWithheld { level }
                if level < self.kernels.len() && self.first_without_sve.is_none() =>
            {
                self.first_without_sve = Some(level + 2);
                self.progress.warn(format_args!(
                    "L{} gets no SVE: together with EL2, it would crash L{level}'s Linux {}; give \
                     L{level} the nestvm series, Linux 6.18.40, or 7.1 or later",
                    level + 2,
                    self.kernels[level]
                ));
            }
            Event::FellBack { level, cause }
                if (1..self.depth).contains(&level) && self.fell_back_at.is_none() =>
            {
                self.fell_back_at = Some(level);
                self.progress.warn(format_args!(
                    "I/O is relayed from L{level} down, not direct: {}",
                    printable(&cause)
                ));
            }
            Event::Console { level, bytes } if (1..=self.depth).contains(&level) => {
                let announced = self.logs.append(level, &bytes)?;
                self.watch_for_panic(level, announced)?;
            }
            Event::Ended { level, end } if level <= self.depth => {
                return Err(self.ended(level, end));
            }
            Event::Finished | Event::Measured(_) => {
                if event == Event::Finished
                    && let Some(warning) = self.memory.warning(&self.logs)
                {
                    self.progress.warn(warning);
                }
                return match self.process.lost_write()? {
                    Some(lost) => Err(self.storage.loss_on_disk(&lost)),
                    None => Ok(Some(event)),
                };
            }
            event => return Ok(Some(event)),
        }
        Ok(None)
    }

    fn check(&mut self) -> Result<()> {
        let is_overdue = self
            .waiting_since
            .take_if(|since| since.elapsed() > OVERDUE);
        if let Some(advice) = is_overdue.and_then(|_| self.advice_on_silence()) {
            self.progress.warn(advice);
        }
        let expired = self.timeout.filter(|limit| self.started.elapsed() > *limit);
        let Some(stop) = stop::check().err().or(expired.map(Stop::TimedOut)) else {
            return Ok(());
        };
        let (level, state) = match self.kernels.len() {
            up if up > self.depth => (self.depth, "working"),
            booting => (booting, "booting"),
        };
        let advice = self
            .advice_on_silence()
            .map(|advice| format!("\n  {advice}"));
        let (advice, log) = (advice.unwrap_or_default(), self.keep_logs(level));
        let message = format!("{stop} while L{level} was {state}{advice}{log}");
        Err(stop::described(stop, message))
    }

    fn limit_from_now(&mut self, limit: Duration) {
        self.timeout = Some(self.started.elapsed() + limit);
    }

    fn has_storage(&self) -> bool {
        self.storage.is_writable
    }

    fn out_of_turn(&mut self) -> anyhow::Error {
        let level = self.kernels.len().saturating_sub(1);
        self.failure(level, "it sent a message out of turn")
    }
}
