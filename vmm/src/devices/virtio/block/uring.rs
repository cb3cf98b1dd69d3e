//! The `Async` engine: every request that waits for storage does so at the same time.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::AsRawFd;

use io_uring::register::Restriction;
use io_uring::{IoUring, opcode, squeue, types};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::disk::{Completion, Kind, Operation};
use super::job::Job;
use super::losses::Losses;
use crate::devices::virtio::ring::RING_SIZE;

/// The `user_data` of the wait for more jobs. Jobs have their numbers.
const DOORBELL: u64 = u64::MAX;

pub struct Uring {
    ring: IoUring,
    /// With the vectors that the kernel may still read.
    in_flight: BTreeMap<u64, (Job, Vec<libc::iovec>)>,
    /// The number of the job in flight that flushes. Linux tells only one of several flushes about
    /// a failed write-back, so each has to end before the next starts.
    flushing: Option<u64>,
    later_flushes: VecDeque<Job>,
    doorbell: EventFd,
    is_doorbell_watched: bool,
}

// SAFETY: the vectors point into guest RAM, which any thread may use.
unsafe impl Send for Uring {}

impl Uring {
    pub fn new() -> io::Result<Self> {
        let entries = 2 * u32::from(RING_SIZE);
        let ring = IoUring::builder().setup_r_disabled().build(entries)?;
        // Seccomp does not see what goes through a ring.
        let allowed = [
            opcode::Readv::CODE,
            opcode::Writev::CODE,
            opcode::Fsync::CODE,
            opcode::PollAdd::CODE,
        ];
        (ring.submitter()).register_restrictions(&mut allowed.map(Restriction::sqe_op))?;
        ring.submitter().register_enable_rings()?;
        Ok(Self {
            ring,
            in_flight: BTreeMap::new(),
            flushing: None,
            later_flushes: VecDeque::new(),
            doorbell: EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?,
            is_doorbell_watched: false,
        })
    }

    /// Ends a [`Uring::wait`].
    pub fn doorbell(&self) -> io::Result<EventFd> {
        self.doorbell.try_clone()
    }

    /// Hands back a job that has no single operation.
    pub fn start(&mut self, job: Job) -> Option<Job> {
        let Some(operation) = job.operation() else {
            return Some(job);
        };
        let flushes = operation.flushes();
        if flushes && self.flushing.is_some() {
            self.later_flushes.push_back(job);
            return None;
        }
        let Operation {
            file,
            kind,
            at,
            vectors,
        } = operation;
        let (file, start) = (types::Fd(file), vectors.as_ptr());
        let (count, offset) = (
            vectors.len().try_into().unwrap_or(0),
            at.offset.cast_unsigned(),
        );
        let entry = match kind {
            Kind::Read => opcode::Readv::new(file, start, count)
                .offset(offset)
                .build(),
            Kind::Write => {
                let write = opcode::Writev::new(file, start, count).offset(offset);
                write.rw_flags(at.flags).build()
            }
            Kind::Flush => opcode::Fsync::new(file)
                .flags(types::FsyncFlags::DATASYNC)
                .build(),
        };
        // SAFETY: `in_flight` keeps the vectors, and the job keeps its file and guest RAM.
        if unsafe { self.push(&entry.user_data(job.number)) }.is_err() {
            return Some(job);
        }
        if flushes {
            self.flushing = Some(job.number);
        }
        self.in_flight.insert(job.number, (job, vectors));
        None
    }

    /// # Safety
    ///
    /// What the entry refers to must last until it completes.
    unsafe fn push(&mut self, entry: &squeue::Entry) -> Result<(), squeue::PushError> {
        // SAFETY: the caller promises it.
        unsafe { self.ring.submission().push(entry) }
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }

    /// Waits for a job or the doorbell, and returns the numbers and results of the jobs that have ended.
    pub fn wait(&mut self, losses: &Losses) -> Vec<(u64, Option<Completion>)> {
        if !self.is_doorbell_watched {
            let (file, readable) = (self.doorbell.as_raw_fd(), libc::POLLIN.cast_unsigned());
            let watch = opcode::PollAdd::new(types::Fd(file), readable.into()).build();
            // SAFETY: it refers only to the doorbell, which lasts as long as the ring.
            self.is_doorbell_watched = unsafe { self.push(&watch.user_data(DOORBELL)) }.is_ok();
        }
        if let Err(error) = self.ring.submit_and_wait(1) {
            // A signal, or a lack of memory. What the kernel has not taken stays in the ring.
            log::debug!("io_uring: {error}");
        }
        let mut ended = Vec::new();
        for entry in self.ring.completion() {
            if let Some((job, _)) = self.in_flight.remove(&entry.user_data()) {
                let result = usize::try_from(entry.result())
                    .map_err(|_| io::Error::from_raw_os_error(-entry.result()));
                self.flushing.take_if(|number| *number == job.number);
                ended.push((job.number, job.conclude(result, losses)));
            } else {
                // It fails only if there is nothing to clear.
                let _ = self.doorbell.read();
                self.is_doorbell_watched = false;
            }
        }
        while self.flushing.is_none()
            && let Some(job) = self.later_flushes.pop_front()
        {
            ended.extend(self.start(job).map(|job| (job.number, job.run(losses))));
        }
        ended
    }
}
