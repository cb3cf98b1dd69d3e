//! Any KVM must deliver each SGI and timer interrupt once, and only while it is unmasked.

use anyhow::Result;

use super::gic::{
    DISTRIBUTOR_ON, GICD_CTLR, ICENABLER, IGROUPR, IPRIORITYR, ISENABLER, TIMER, redistributor, sgi,
};
use super::scripted::{Guest, PRIORITY, PRIORITY_MASK, Script};

/// In µs, and longer than an interrupt takes to arrive.
const GRACE: u32 = 1000;

fn check(script: Script) -> Result<()> {
    let mut guest = Guest::new(script)?;
    guest.run()?;
    guest.report()
}

/// Each write has one target, and no vCPU has more interrupts than list registers.
pub fn ping_pong() -> Result<()> {
    let mut script = Script::new();
    for mode in 0..2 {
        script.set_eoi_mode(mode);
        for round in 0..4 {
            // The timers fire at some other point of an exchange in each round.
            script.arm(0, 30 + 37 * round);
            script.arm(1, 190 - 41 * round);
            (0..16).for_each(|intid| script.exchange(intid % 2, intid));
            (0..2).for_each(|vcpu| script.sleep(vcpu, TIMER));
        }
        script.meet();
        for intid in 0..16 {
            let vcpu = intid % 2;
            script.send(vcpu, intid, &[vcpu]);
            script.spin(vcpu, vcpu, intid);
        }
        script.meet();
        // The next one often comes while the last is still active.
        for _ in 0..16 {
            script.send(0, 5, &[1]);
            script.spin(0, 1, 5);
        }
        script.meet();
    }
    check(script)
}

/// Some have expired at once, some while masked, and others end a sleep.
pub fn timers() -> Result<()> {
    let mut script = Script::new();
    for mode in 0..2 {
        script.set_eoi_mode(mode);
        for (vcpu, microseconds) in [0, 1, 5, 20, 100, 700]
            .repeat(3)
            .into_iter()
            .flat_map(|it| [(0, it), (1, it)])
        {
            script.arm(vcpu, microseconds);
            script.sleep(vcpu, TIMER);

            script.mask(vcpu, true);
            script.arm(vcpu, microseconds / 8);
            script.delay(vcpu, 30);
            script.mask(vcpu, false);
            script.spin(vcpu, vcpu, TIMER);
        }
    }
    check(script)
}

/// Writes with several targets or none, and more interrupts at once than list registers.
pub fn bursts() -> Result<()> {
    let mut script = Script::new();
    for mode in 0..2 {
        script.set_eoi_mode(mode);
        for (sender, taker, count) in [(0, 1, 3), (1, 0, 4), (0, 1, 16), (1, 1, 16), (0, 0, 5)] {
            script.mask(taker, true);
            script.arm(taker, 20);
            script.meet();
            (0..count).for_each(|intid| script.send(sender, intid, &[taker]));
            script.meet();
            (0..count)
                .chain([TIMER])
                .for_each(|intid| script.sleep(taker, intid));
        }
        script.meet();
        for vcpu in 0..2 {
            script.send(vcpu, 1, &[0, 1]);
            script.broadcast(vcpu, 2);
            // No vCPU has these affinities, though each differs from vCPU 0's in one field only.
            for field in [16, 32, 48] {
                script.send_uncounted(vcpu, sgi(3, &[0]) | 1 << field);
            }
            script.send_uncounted(vcpu, sgi(3, &[2]));
            // One that is pending already stays one.
            script.mask(vcpu, true);
            script.send(vcpu, 4, &[vcpu]);
            script.send_uncounted(vcpu, sgi(4, &[vcpu]));
            for intid in [1, 2, 4] {
                (0..2).for_each(|taker| script.sleep(taker, intid));
            }
            script.meet();
        }
    }
    check(script)
}

/// How vCPU 0 can keep an interrupt from vCPU 1.
#[derive(Clone, Copy)]
enum Barrier {
    Disabled,
    LowPriority,
    Group0,
    DistributorOff,
}

impl Barrier {
    fn raise(self, script: &mut Script, intid: usize) {
        let (address, value) = match self {
            Self::Disabled => (redistributor(1, ICENABLER), 1 << intid),
            Self::LowPriority => priority(intid, PRIORITY_MASK + 0x10),
            Self::Group0 => (redistributor(1, IGROUPR), !(1 << intid)),
            Self::DistributorOff => (GICD_CTLR, 0),
        };
        script.write(0, address, value);
    }

    fn lower(self, script: &mut Script, intid: usize) {
        let (address, value) = match self {
            Self::Disabled => return enable(script, intid),
            Self::LowPriority => priority(intid, PRIORITY),
            Self::Group0 => (redistributor(1, IGROUPR), u32::MAX),
            Self::DistributorOff => (GICD_CTLR, DISTRIBUTOR_ON),
        };
        script.write(0, address, value);
        // KVM does not queue what became pending while the distributor was off.
        if matches!(self, Self::DistributorOff) {
            enable(script, intid);
        }
    }
}

/// vCPU 1 enables its timer itself, because Linux fails `remote_enable`.
fn enable(script: &mut Script, intid: usize) {
    script.meet();
    let writer = usize::from(intid == TIMER);
    script.write(writer, redistributor(1, ISENABLER), 1 << intid);
}

/// The write that gives one of vCPU 1's interrupts this priority.
fn priority(intid: usize, priority: u8) -> (u64, u32) {
    let mut bytes = [PRIORITY; 4];
    bytes[intid % 4] = priority;
    let address = redistributor(1, IPRIORITYR + (intid as u64 & !3));
    (address, u32::from_le_bytes(bytes))
}

/// vCPU 1 only spins, so nothing but vCPU 0's write can make it leave the guest in time.
pub fn masking() -> Result<()> {
    use Barrier::{Disabled, DistributorOff, Group0, LowPriority};
    let mut script = Script::new();
    for barrier in [Disabled, LowPriority, Group0, DistributorOff] {
        for (source, intid) in [(0, 0), (0, 9), (1, 15), (1, TIMER)] {
            let fire = |script: &mut Script| match intid {
                TIMER => script.arm(source, 10),
                _ => script.send(source, intid, &[1]),
            };
            for _ in 0..4 {
                fire(&mut script);
                script.spin(source, 1, intid);
            }
            // An interrupt whose priority changes while it is active may stay active for good.
            script.spin(1, 1, intid);
            script.meet();
            barrier.raise(&mut script, intid);
            script.meet();
            fire(&mut script);
            script.meet();
            script.delay(0, GRACE);
            script.expect(0, 1, intid, 1);
            barrier.lower(&mut script, intid);
            script.spin(0, 1, intid);
            script.meet();
        }
    }
    check(script)
}

/// One vCPU enables the other's timer, which has fired. Linux samples the writer's timer instead,
/// and so drops the interrupt.
pub fn remote_enable() -> Result<()> {
    let mut script = Script::new();
    for _ in 0..4 {
        Barrier::Disabled.raise(&mut script, TIMER);
        script.meet();
        script.arm(1, 10);
        script.meet();
        script.delay(0, GRACE);
        script.write(0, redistributor(1, ISENABLER), 1 << TIMER);
        script.delay(0, GRACE);
        script.expect(0, 1, TIMER, 0);
    }
    Guest::new(script)?.run()
}

/// Moves to a new VM while an SGI or the timer is pending, while it is active, and in mid-exchange.
pub fn migration() -> Result<()> {
    let mut script = Script::new();
    // A new VM takes a few entries to find its pace.
    let warm_up = |script: &mut Script| {
        (0..8).for_each(|intid| script.exchange(0, intid));
        script.meet();
    };
    for mode in 0..2 {
        script.set_eoi_mode(mode);
        warm_up(&mut script);
        (0..2).for_each(|vcpu| script.mask(vcpu, true));
        script.meet();
        script.send(0, 8, &[1]);
        script.send(0, 9, &[0]);
        script.arm(0, 0);
        script.delay(0, 50);
        script.pause(0);
        script.meet();
        for (vcpu, intid) in [(1, 8), (0, 9), (0, TIMER)] {
            script.sleep(vcpu, intid);
        }

        warm_up(&mut script);
        script.pause_in_handler(1);
        script.meet();
        script.exchange(0, 10);

        warm_up(&mut script);
        script.pause_in_handler(0);
        script.arm(0, 20);
        script.sleep(0, TIMER);

        // The signal finds vCPU 1 busy with interrupts of its own, and with one on its way.
        warm_up(&mut script);
        script.send(0, 11, &[1]);
        script.pause(0);
        for _ in 0..12 {
            script.arm(1, 40);
            script.send(1, 12, &[1]);
            script.sleep(1, 12);
            script.sleep(1, TIMER);
        }
        script.sleep(1, 11);
    }
    check(script)
}
