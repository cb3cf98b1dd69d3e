//! A request that has to wait for storage.

use std::sync::Arc;
use std::time::Instant;
use std::{io, thread};

use super::disk::{Completion, Disk, Operation, Request};
use super::losses::Losses;

/// A request, with the disk that the drive had when the guest made it.
pub struct Job {
    /// In the order of the requests.
    pub number: u64,
    disk: Arc<Disk>,
    request: Request,
    /// It is counted from the request, so that the delays of a batch overlap.
    due: Option<Instant>,
}

impl Job {
    pub fn new(number: u64, disk: Arc<Disk>, request: Request) -> Self {
        let due = disk.delay().map(|delay| Instant::now() + delay);
        Self {
            number,
            disk,
            request,
            due,
        }
    }

    pub fn run(self, losses: &Losses) -> Option<Completion> {
        if let Some(due) = self.due {
            thread::sleep(due.saturating_duration_since(Instant::now()));
        }
        self.disk.execute(self.request, losses)
    }

    /// The one operation that would do the job, if there is one.
    pub fn operation(&self) -> Option<Operation> {
        (self.due.is_none()).then(|| self.disk.operation(&self.request))?
    }

    /// Ends a job whose operation has moved so many bytes.
    pub fn conclude(self, moved: io::Result<usize>, losses: &Losses) -> Option<Completion> {
        self.disk.conclude(self.request, moved, losses)
    }
}
