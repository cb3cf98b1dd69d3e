//! What the two vCPUs are to do, and how many interrupts each must then have taken.

use super::program::{Action, MARK, PAUSE_IN_HANDLER, PRIVATE_INTERRUPTS, Step, record};
use crate::kvm::gic::{
    DISTRIBUTOR_ON, GICD_CTLR, IGROUPR, IPRIORITYR, ISENABLER, TIMER, redistributor, sgi,
};

/// That of every interrupt, at first.
pub const PRIORITY: u8 = 0xa0;

/// The vCPUs take their own steps in order, but wait for each other only where a step says so.
#[derive(Default)]
pub struct Script {
    pub(super) steps: [Vec<Step>; 2],
    pub(super) due: [[u32; PRIVATE_INTERRUPTS]; 2],
    pub(super) sgi_writes: u32,
    meetings: u32,
}

impl Script {
    /// Starts by enabling the SGIs and the timer, in group 1.
    pub fn new() -> Self {
        let mut script = Self::default();
        script.write(0, GICD_CTLR, DISTRIBUTOR_ON);
        for vcpu in 0..2 {
            for intid in [0, 4, 8, 12, TIMER as u64 & !3] {
                let priorities = u32::from_le_bytes([PRIORITY; 4]);
                script.write(vcpu, redistributor(vcpu, IPRIORITYR + intid), priorities);
            }
            script.write(vcpu, redistributor(vcpu, IGROUPR), u32::MAX);
            script.write(vcpu, redistributor(vcpu, ISENABLER), 0xffff | 1 << TIMER);
        }
        script.meet();
        script
    }

    fn push(&mut self, vcpu: usize, action: Action, value: u32, operand: u64) {
        self.steps[vcpu].push(Step {
            action,
            value,
            operand,
        });
    }

    fn compare(&mut self, vcpu: usize, action: Action, taker: usize, intid: usize) {
        let count = record(taker) + intid as u64 * 8;
        self.push(vcpu, action, self.due[taker][intid], count);
    }

    pub fn write(&mut self, vcpu: usize, address: u64, value: u32) {
        self.push(vcpu, Action::Write, value, address);
    }

    pub fn send(&mut self, vcpu: usize, intid: usize, targets: &[usize]) {
        self.send_uncounted(vcpu, sgi(intid, targets));
        targets.iter().for_each(|it| self.due[*it][intid] += 1);
    }

    /// To every vCPU but the sender.
    pub fn broadcast(&mut self, vcpu: usize, intid: usize) {
        self.send_uncounted(vcpu, sgi(intid, &[]) | 1 << 40);
        self.due[1 - vcpu][intid] += 1;
    }

    /// A write that must add no interrupt.
    pub fn send_uncounted(&mut self, vcpu: usize, value: u64) {
        self.push(vcpu, Action::Send, 0, value);
        self.sgi_writes += 1;
    }

    pub fn arm(&mut self, vcpu: usize, microseconds: u32) {
        self.push(vcpu, Action::Arm, microseconds, 0);
        self.due[vcpu][TIMER] += 1;
    }

    /// Waits with `WFI` for what is due. This unmasks interrupts.
    pub fn sleep(&mut self, vcpu: usize, intid: usize) {
        self.compare(vcpu, Action::Sleep, vcpu, intid);
    }

    /// Waits until `taker` has taken what is due, and gives KVM no cause for an exit.
    pub fn spin(&mut self, vcpu: usize, taker: usize, intid: usize) {
        self.compare(vcpu, Action::Spin, taker, intid);
    }

    /// Has `vcpu` check that `taker` has taken all that is due, except for `held` interrupts.
    pub fn expect(&mut self, vcpu: usize, taker: usize, intid: usize, held: u32) {
        let count = record(taker) + intid as u64 * 8;
        self.push(vcpu, Action::Expect, self.due[taker][intid] - held, count);
    }

    /// One vCPU sends an SGI, and sleeps until the other has answered with the same.
    pub fn exchange(&mut self, first: usize, intid: usize) {
        for (sender, taker) in [(first, 1 - first), (1 - first, first)] {
            self.send(sender, intid, &[taker]);
            self.sleep(taker, intid);
            self.expect(taker, taker, intid, 0);
        }
    }

    /// Each vCPU spins until the other has come this far.
    pub fn meet(&mut self) {
        self.meetings += 1;
        for vcpu in 0..2 {
            self.write(vcpu, record(vcpu) + MARK, self.meetings);
            self.push(vcpu, Action::Spin, self.meetings, record(1 - vcpu) + MARK);
        }
    }

    pub fn spin_forever(&mut self, vcpu: usize) {
        self.push(vcpu, Action::Spin, u32::MAX, record(vcpu) + MARK);
    }

    pub fn delay(&mut self, vcpu: usize, microseconds: u32) {
        self.push(vcpu, Action::Delay, microseconds, 0);
    }

    /// With `PSTATE.I`, of which no hypervisor hears.
    pub fn mask(&mut self, vcpu: usize, is_masked: bool) {
        self.push(vcpu, Action::Mask, is_masked.into(), 0);
    }

    pub fn set_eoi_mode(&mut self, mode: u32) {
        (0..2).for_each(|vcpu| self.push(vcpu, Action::EoiMode, mode, 0));
    }

    /// The host then stops the other vCPU too, wherever it is.
    pub fn pause(&mut self, vcpu: usize) {
        self.push(vcpu, Action::Pause, 0, 0);
    }

    /// Likewise, when the vCPU has acknowledged its next interrupt.
    pub fn pause_in_handler(&mut self, vcpu: usize) {
        self.write(vcpu, record(vcpu) + PAUSE_IN_HANDLER, 1);
    }

    /// An interrupt that nobody has asked for gets some time to arrive.
    pub(super) fn end(&mut self) {
        self.meet();
        for vcpu in 0..2 {
            self.delay(vcpu, 500);
            self.push(vcpu, Action::End, 0, 0);
        }
    }
}
