//! A named stack's directory, which only its owner can enter.

use std::env;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::process::{Flock, FlockType, Pid, fcntl_getlk, geteuid};

use super::description::Description;
use super::name::Name;
use super::record::{KeptImage, Record, State};
use crate::options::RootOverlay;
use crate::term::input;
use crate::term::output::{self, OutputFile};

const DESCRIPTION: &str = "running.json";
const LOCK: &str = "lock";
const RECORD: &str = "stack.json";
const SOCKET: &str = "socket";
const MAX_RECORD_KIB: u64 = 4096;

pub struct Home {
    name: Name,
    directory: PathBuf,
}

/// The sole right to run a stack. Its holder loses it by asking for [`Home::keeper`] or a status,
/// since any close of the file ends a POSIX lock.
pub struct Claim {
    _lock: File,
}

/// While it is held, no stack gains a keeper, is given up by one, or is removed. It is held only
/// for moments.
pub struct Turn<'a> {
    home: &'a Home,
    _lock: File,
}

/// A stack, as it was at one moment.
pub struct Status {
    pub state: State,
    /// Why it has ended unasked.
    pub cause: Option<String>,
    pub keeper: Option<Pid>,
    pub record: Option<Record>,
}

fn stacks() -> Result<PathBuf> {
    let chosen = env::var_os("NESTVM_STATE").filter(|value| !value.is_empty());
    let state = (chosen.map(PathBuf::from)).or_else(|| Some(dirs::state_dir()?.join("nestvm")));
    let state = state.context("there is no home directory for named stacks; set NESTVM_STATE")?;
    Ok(path::absolute(state)?.join("stacks"))
}

impl Home {
    /// It need not exist.
    pub fn of(name: &Name) -> Result<Self> {
        let directory = stacks()?.join(name.to_string());
        ensure!(
            (directory.metadata().ok()).is_none_or(|found| found.uid() == geteuid().as_raw()),
            "{} is another user's; choose another name, or set NESTVM_STATE",
            directory.display()
        );
        Ok(Self {
            name: name.clone(),
            directory,
        })
    }

    /// By name.
    pub fn all() -> Result<Vec<Self>> {
        let stacks = stacks()?;
        let entries = match fs::read_dir(&stacks) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.with_context(|| format!("cannot list {}", stacks.display()))?,
        };
        let names = entries
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let mut homes: Vec<_> = names
            .flat_map(|name| Self::of(&name))
            .filter(Self::exists)
            .collect();
        homes.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(homes)
    }

    pub fn name(&self) -> &Name {
        &self.name
    }

    fn exists(&self) -> bool {
        self.directory.join(LOCK).exists()
    }

    fn absence(&self) -> String {
        format!("there is no stack {}; `nestvm ps` lists them", self.name)
    }

    fn cannot_write(&self) -> String {
        let directory = self.directory.display();
        format!("cannot write to {directory}; NESTVM_STATE chooses another place")
    }

    /// Waits for it.
    pub fn turn(&self) -> Result<Turn<'_>> {
        // A lock in the stack's own directory would go with that.
        let stacks = stacks()?;
        let take = || {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&stacks)?;
            let lock = File::open(&stacks)?;
            lock.lock().map(|()| lock)
        };
        Ok(Turn {
            home: self,
            _lock: take().with_context(|| self.cannot_write())?,
        })
    }

    /// Waits for it. While the file is open, the stack gains no keeper and is not removed, and
    /// other stacks do not wait. Take it before a [`Turn`].
    pub fn hold_disks(&self) -> Result<Option<File>> {
        match File::open(&self.directory) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            lock => lock.and_then(|lock| lock.lock().map(|()| Some(lock))),
        }
        .with_context(|| self.cannot_write())
    }

    pub fn claim(&self) -> Result<Claim> {
        let Self { name, directory } = self;
        let _disks = self.hold_disks()?;
        let _turn = self.turn()?;
        // Removing the stack would take along whatever is there.
        ensure!(
            self.exists() || fs::read_dir(directory).map_or(0, Iterator::count) == 0,
            "{} is no stack's; choose another name, or set NESTVM_STATE",
            directory.display()
        );
        let open = || {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(directory)?;
            fs::set_permissions(directory, Permissions::from_mode(0o700))?;
            File::options()
                .append(true)
                .create(true)
                .open(directory.join(LOCK))
        };
        let lock = open().with_context(|| self.cannot_write())?;
        if fcntl_lock(&lock, FlockOperation::NonBlockingLockExclusive).is_err() {
            bail!("{name} is up already; use `nestvm exec {name}`, or `nestvm down {name}` first");
        }
        // A keeper that was killed has left a record that would now pass for this one's.
        if let Some(mut record) = self.record()?.filter(|it| it.state == State::Running) {
            (record.state, record.cause) = record.unkept_state();
            self.write(&record)?;
        }
        Ok(Claim { _lock: lock })
    }

    /// Gives the stack up, and records how it ended.
    pub fn release(&self, claim: Claim, record: &Record) -> Result<()> {
        let _turn = self.turn()?;
        drop(claim);
        self.write(record)
    }

    /// The process that has the claim.
    pub fn keeper(&self) -> Option<Pid> {
        let lock = File::open(self.directory.join(LOCK)).ok()?;
        fcntl_getlk(lock, &Flock::from(FlockType::WriteLock))
            .ok()??
            .pid
    }

    /// It is an error if there is no such stack.
    pub fn status(&self) -> Result<Status> {
        ensure!(self.exists(), self.absence());
        self.turn()?.status().with_context(|| self.absence())
    }

    pub fn record(&self) -> Result<Option<Record>> {
        let path = self.directory.join(RECORD);
        let record = match input::text(&path, MAX_RECORD_KIB) {
            Err(_) if !path.exists() => return Ok(None),
            text => text.and_then(|text| Record::parse(&text)),
        };
        record.map(Some).with_context(|| {
            format!(
                "cannot use {} (`nestvm down --remove {}` deletes the stack)",
                path.display(),
                self.name
            )
        })
    }

    pub fn existing_record(&self) -> Result<Record> {
        ensure!(self.exists(), self.absence());
        self.record()?
            .with_context(|| format!("{} has not booted", self.name))
    }

    pub fn write(&self, record: &Record) -> Result<()> {
        OutputFile::new(&self.directory.join(RECORD))?.write(&output::json(record)?)
    }

    pub fn describe(&self, description: &Description) -> Result<()> {
        OutputFile::new(&self.directory.join(DESCRIPTION))?.write(&output::json(description)?)
    }

    /// Of a stack that is up.
    pub fn description(&self) -> Result<Description> {
        let text = input::text(&self.directory.join(DESCRIPTION), MAX_RECORD_KIB);
        let read = text.and_then(|text| Ok(serde_json::from_str(&text)?));
        read.with_context(|| {
            format!(
                "cannot read the description of {}; take it down and up again",
                self.name
            )
        })
    }

    pub fn image(&self, kept: &KeptImage) -> RootOverlay {
        let mut base = kept.root.clone();
        base.disk = self.image_disk();
        let changes = Some(self.changes_disk());
        RootOverlay { base, changes }
    }

    pub fn image_disk(&self) -> PathBuf {
        self.directory.join("image.img")
    }

    pub fn changes_disk(&self) -> PathBuf {
        self.directory.join("changes.img")
    }

    /// Beside the disks. It vanishes when it is closed.
    pub fn unnamed_file(&self) -> Result<File> {
        tempfile::tempfile_in(&self.directory).with_context(|| self.cannot_write())
    }

    pub fn logs(&self) -> PathBuf {
        self.directory.join("logs")
    }

    pub fn keepers_log(&self) -> io::Result<File> {
        File::create(self.directory.join("keeper.log"))
    }

    pub fn listen(&self) -> Result<UnixListener> {
        let _ = fs::remove_file(self.directory.join(SOCKET));
        self.at_socket(|path| UnixListener::bind(path))
            .context("cannot create the stack's socket")
    }

    pub fn connect(&self) -> io::Result<UnixStream> {
        self.at_socket(|path| UnixStream::connect(path))
    }

    /// A socket's path has at most 107 bytes, and the directory's may have more.
    fn at_socket<T>(&self, open: impl Fn(&Path) -> io::Result<T>) -> io::Result<T> {
        let directory = File::open(&self.directory)?;
        open(format!("/proc/self/fd/{}/{SOCKET}", directory.as_raw_fd()).as_ref())
    }
}

impl Turn<'_> {
    /// `None` if there is no such stack.
    pub fn status(&self) -> Option<Status> {
        let home = self.home;
        let (keeper, record) = (home.keeper(), home.record());
        let (state, cause) = match (keeper, &record) {
            (_, Err(error)) => (State::Damaged, Some(format!("{error:#}"))),
            (Some(_), Ok(Some(record))) if record.state == State::Running => (State::Running, None),
            (Some(_), Ok(_)) => (State::Starting, None),
            (None, Ok(Some(record))) => record.unkept_state(),
            (None, Ok(None)) => (
                State::Crashed,
                Some("it was interrupted before it booted".into()),
            ),
        };
        home.exists().then(|| Status {
            state,
            cause,
            keeper,
            record: record.ok().flatten(),
        })
    }

    /// The stack must have no keeper but the caller.
    pub fn remove(&self) -> Result<()> {
        let directory = &self.home.directory;
        // A record must not outlast its disks.
        let _ = fs::remove_file(directory.join(RECORD));
        fs::remove_dir_all(directory)
            .with_context(|| format!("cannot remove {}", directory.display()))
    }
}
