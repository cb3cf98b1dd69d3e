//! Workloads that are one call into the deepest level's own kernel.

use std::num::NonZero;
use std::os::unix::process::{CommandExt, parent_id};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use memmap2::{Advice, MmapMut};

use super::{Operation, VectorUse, Work};
use crate::init::kernel_log;
use crate::measure::op_times::OpTimes;

/// Long enough for an L2 to go idle, and for its hypervisor to stop polling.
const SLEEP: Duration = Duration::from_millis(1);
/// What a kernel and the agent use and free again as they start, beyond what the log tells of.
const FREED_QUIETLY_KIB: usize = 4 << 10;

pub struct SystemCall {
    parent: u32,
}

impl SystemCall {
    pub fn new() -> Self {
        Self {
            parent: parent_id(),
        }
    }
}

impl Operation for SystemCall {
    fn operate(&mut self) -> Result<()> {
        ensure!(parent_id() == self.parent, "getppid changed its answer");
        Ok(())
    }
}

pub struct ForkAndExec(Command);

impl ForkAndExec {
    pub fn new() -> Self {
        let mut command = Command::new("/bin/true");
        // SAFETY: the closure does nothing. Its presence makes the library fork, and not `vfork`.
        unsafe { command.pre_exec(|| Ok(())) };
        Self(command)
    }
}

impl Operation for ForkAndExec {
    fn operate(&mut self) -> Result<()> {
        let status = self.0.status().context("cannot run /bin/true")?;
        ensure!(status.success(), "/bin/true ended with {status}");
        Ok(())
    }
}

pub struct Sleep;

impl Sleep {
    pub fn new() -> Result<Self> {
        rustix::thread::set_current_timer_slack(NonZero::new(1))?;
        Ok(Self)
    }
}

impl Operation for Sleep {
    fn operate(&mut self) -> Result<()> {
        let start = Instant::now();
        std::thread::sleep(SLEEP);
        let slept = start.elapsed();
        ensure!(slept >= SLEEP, "a timer of {SLEEP:?} fired after {slept:?}");
        Ok(())
    }
}

/// Touches one new page after another.
pub struct FirstTouch {
    memory: MmapMut,
    touched: usize,
    /// Takes up the free pages that the guest has used before.
    _used_before: MmapMut,
}

impl FirstTouch {
    pub fn map(pages: u64) -> Result<Self> {
        let map = |pages: usize| {
            let memory =
                MmapMut::map_anon(pages * rustix::param::page_size()).with_context(|| {
                    format!("cannot map {pages} pages; lower --ops or raise --memory")
                })?;
            // A kernel without huge pages refuses the advice, and has no need of it.
            let _ = memory.advise(Advice::NoHugePage);
            anyhow::Ok(memory)
        };
        let page = rustix::param::page_size();
        let mut used_before = map((freed_since_boot_kib()? << 10) / page)?;
        (used_before.iter_mut().step_by(page)).for_each(|byte| *byte = 1);
        Ok(Self {
            memory: map(pages.try_into()?)?,
            touched: 0,
            _used_before: std::hint::black_box(used_before),
        })
    }

    /// The first word of each page.
    fn pages(&mut self) -> impl Iterator<Item = (usize, &mut usize)> {
        let words = bytemuck::cast_slice_mut(&mut self.memory);
        let per_page = rustix::param::page_size() / size_of::<usize>();
        (1..).zip(words.iter_mut().step_by(per_page))
    }
}

/// Generously. Linux hands those pages out first, and the hypervisor has them already.
fn freed_since_boot_kib() -> Result<usize> {
    let (mut log, mut kib) = (kernel_log::open()?, FREED_QUIETLY_KIB);
    while let Some(record) = kernel_log::next_record(&mut log)? {
        // As in "Freeing initrd memory: 7172K".
        let size = (record.text.strip_prefix("Freeing ")).and_then(|it| {
            it.rsplit_once(' ')?
                .1
                .strip_suffix('K')?
                .parse::<usize>()
                .ok()
        });
        kib += size.unwrap_or(0) * 5 / 4;
    }
    Ok(kib)
}

impl Work for FirstTouch {
    fn run(&mut self, ops: u64, vectors: VectorUse, times: &mut OpTimes) -> Result<()> {
        let (touched, ops) = (self.touched, usize::try_from(ops)?);
        for (number, word) in self.pages().skip(touched).take(ops) {
            vectors.touch();
            *word = number;
            times.note();
        }
        self.touched += ops;
        Ok(())
    }

    fn finish(&mut self) -> Result<Vec<u8>> {
        let touched = self.touched;
        let intact = self
            .pages()
            .take(touched)
            .all(|(number, word)| *word == number);
        ensure!(intact, "a page lost what was written to it");
        Ok(Vec::new())
    }
}
