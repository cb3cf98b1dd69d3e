//! `ctxsw`, `ipi` and `ipi-sleep`: two processes pass a counter back and forth through pipes.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nestvm_protocol::{Entry, FpUse, Placement};
use rustix::process::Pid;

use super::pinned::{Pinned, pin};
use super::{Operation, VectorUse};
use crate::measure::pace::spin_until;

/// Four times as long as a hypervisor polls.
const PARTNERS_SLEEP: Duration = Duration::from_millis(2);

pub struct PingPong {
    partner: Child,
    to_partner: io::PipeWriter,
    from_partner: io::PipeReader,
    counter: u8,
    lets_partner_sleep: bool,
    _pinned: Pinned,
}

impl PingPong {
    pub fn start(placement: Placement, fp: FpUse) -> Result<Self> {
        let ((input, to_partner), (from_partner, output)) = (io::pipe()?, io::pipe()?);
        let partner = Command::new(std::env::current_exe()?)
            .args(Entry::Partner { fp }.words())
            .stdin(Stdio::from(input))
            .stdout(output)
            .spawn()?;
        let game = Self {
            partner,
            to_partner,
            from_partner,
            counter: 0,
            lets_partner_sleep: placement == Placement::SleepingCpu,
            _pinned: Pinned::to(0)?,
        };
        let partners_cpu = match placement {
            Placement::OneCpu => 0,
            Placement::TwoCpus | Placement::SleepingCpu => 1,
        };
        pin(Some(Pid::from_child(&game.partner)), partners_cpu)?;
        Ok(game)
    }
}

impl Operation for PingPong {
    fn operate(&mut self) -> Result<()> {
        if self.lets_partner_sleep {
            spin_until(Instant::now() + PARTNERS_SLEEP);
        }
        let mut answer = [0];
        self.to_partner.write_all(&[self.counter])?;
        self.from_partner.read_exact(&mut answer)?;
        self.counter = self.counter.wrapping_add(1);
        ensure!(answer[0] == self.counter, "the partner lost count");
        Ok(())
    }
}

impl Drop for PingPong {
    fn drop(&mut self) {
        // Neither fails while the partner is our child.
        let _ = self.partner.kill();
        let _ = self.partner.wait();
    }
}

/// The other process.
pub fn partner(fp: FpUse) -> Result<()> {
    let vectors = VectorUse::new(fp)?;
    // The standard streams' buffers would copy with vector registers.
    let mut input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut counter = [0];
    while input.read(&mut counter)? > 0 {
        vectors.touch();
        output.write_all(&[counter[0].wrapping_add(1)])?;
    }
    Ok(())
}
