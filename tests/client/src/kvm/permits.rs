//! The client plays a guest hypervisor, and offers KVM permits of its own making.

use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};

use super::counts::growth;
use super::gic::Register::{Distributor, Interface, Redistributor};
use super::gic::{
    DISTRIBUTOR_ON, GICD_CTLR, GICD_IIDR, Gic, ICACTIVER, ICC_CTLR_EL1, ICC_IGRPEN1_EL1,
    ICC_PMR_EL1, IGROUPR, ISENABLER, TIMER, redistributor, sgi,
};
use super::machine::Level::Hypervisor;
use super::machine::{Machine, STAGE_2, VTTBR_EL2};
use super::owner::{
    CALLED, HARDWARE, ICH_HCR_EL2, ISB, PRIORITY, TAKE, TRAPPED, USED, enter, list, mrs, msr,
    pending, read,
};
use super::registers::{system_register, x};
use super::waiter::{FLAG, WAIT, while_waiting};
use super::{cpus, its};

const VMPIDR_EL2: u64 = system_register(4, 0, 0, 5);
const ICC_SGI1R_EL1: u64 = system_register(0, 12, 11, 5);
const ICC_HPPIR1_EL1: u64 = system_register(0, 12, 12, 2);
const CNTV_TVAL_EL0: u64 = system_register(3, 14, 3, 0);
const CNTV_CTL_EL0: u64 = system_register(3, 14, 3, 1);

// A permit, as it lies in `ICH_HCR_EL2`.
const ALL_SGIS: u64 = 0xffff << 32;
const THE_TIMER: u64 = (1 << 4 | (TIMER as u64 - 16)) << 48;
const ONE_REGISTER: u64 = 1 << 58;
const VALID: u64 = 1 << 61;
const SEEN: u64 = 1 << 62;
const PERMIT: u64 = VALID | ONE_REGISTER | PRIORITY >> 3 << 53 | ALL_SGIS;

const SEND: u32 = msr(ICC_SGI1R_EL1, 0);
const FIRE_TIMER: [u32; 4] = [
    msr(CNTV_TVAL_EL0, 31),
    0xd280_0021, // mov x1, #1
    msr(CNTV_CTL_EL0, 1),
    ISB,
];

/// Each nested vCPU has the affinity of the other vCPU, so that KVM cannot use the wrong one.
fn machine() -> Result<Machine> {
    let machine = Machine::new(0)?;
    for (vcpu, affinity) in machine.vcpus.iter().zip([1, 0]) {
        vcpu.set(VMPIDR_EL2, 1 << 31 | affinity)?;
    }
    Ok(machine)
}

/// As targets of vCPU 0's nested guest.
const ITSELF: usize = 1;
const ITS_PEER: usize = 0;

pub fn honoured() -> Result<()> {
    let Machine {
        vcpus: [mut vcpu, _],
        gic,
        ..
    } = machine()?;
    let exit = enter(&mut vcpu, PERMIT, &[], &[], 0)?;
    exit.expect(CALLED, &[], false).context("with no SGI")?;
    ensure!(
        read(&mut vcpu, ICH_HCR_EL2)? & SEEN != 0,
        "the permit was not seen"
    );

    // The second write finds the first still pending.
    let exit = enter(&mut vcpu, PERMIT, &[], &[SEND, SEND], sgi(7, &[ITSELF]))?;
    exit.expect(CALLED, &[pending(7)], true)?;
    // A kernel may offer it as a register of the vCPU too.
    let shown = gic.get(Interface(0, ICH_HCR_EL2))? | vcpu.get(ICH_HCR_EL2).unwrap_or(0);
    ensure!(
        shown >> 32 == 0,
        "the VMM reads {shown:#x} from ICH_HCR_EL2"
    );
    Ok(())
}

/// Each write must trap, and change nothing.
pub fn exceeded() -> Result<()> {
    let [mut vcpu, _] = machine()?.vcpus;
    let (own, full) = (sgi(7, &[ITSELF]), [pending(40)]);
    for (name, permit, registers, value) in [
        ("an invalid permit", PERMIT & !VALID, &[][..], own),
        ("no register", PERMIT & !ONE_REGISTER, &[], own),
        ("no room", PERMIT, &full, own),
        ("another SGI", PERMIT & !(1 << 39), &[], own),
        ("two targets", PERMIT, &[], sgi(7, &[0, 1])),
        ("a broadcast", PERMIT, &[], own | 1 << 40),
        ("another cluster", PERMIT, &[], own | 1 << 16),
        ("an absent target", PERMIT, &[], sgi(7, &[ITS_PEER])),
    ] {
        let exit = enter(&mut vcpu, permit, registers, &[SEND], value)?;
        exit.expect(TRAPPED, registers, false)
            .with_context(|| format!("with {name}"))?;
    }
    Ok(())
}

/// An SGI reaches a vCPU that is in the sender's guest, and none that is in another.
pub fn targets() -> Result<()> {
    let Machine {
        ram,
        vcpus: [mut sender, mut target],
        ..
    } = machine()?;
    for (vmid, permit, class, registers) in [
        (0, PERMIT, CALLED, &[pending(7)][..]),
        (1, PERMIT, TRAPPED, &[]),
        (0, 0, TRAPPED, &[]),
    ] {
        target.set(VTTBR_EL2, vmid << 48 | STAGE_2)?;
        let (received, sent) = while_waiting(
            ram,
            || enter(&mut target, permit, &[], &WAIT, FLAG),
            || enter(&mut sender, PERMIT, &[], &[SEND], sgi(7, &[ITS_PEER])),
        )?;
        ensure!(
            sent.class == class && sent.registers.is_empty() && received.registers == registers,
            "with VMID {vmid} and permit {permit:#x}: {sent:x?} and {received:x?}"
        );
    }
    Ok(())
}

/// The VMM stops a vCPU that has not run since an SGI was sent to it, and must find that to save.
pub fn paused() -> Result<()> {
    let Machine {
        ram,
        vcpus: [mut sender, mut target],
        gic,
        ..
    } = machine()?;
    let (top, thread) = (list(&mut target)?.end - 1, OnceLock::new());
    let wait = || {
        // SAFETY: this call cannot fail.
        thread.get_or_init(|| unsafe { libc::pthread_self() });
        cpus::set_policy(libc::SCHED_IDLE)?;
        Ok(enter(&mut target, PERMIT, &[], &WAIT, FLAG))
    };
    let send = || {
        // On the target's processor, which it therefore does not get back until the signal.
        cpus::pin(1)?;
        let sent = enter(&mut sender, PERMIT, &[], &[SEND], sgi(7, &[ITS_PEER]))?;
        // SAFETY: the thread is joined only after this closure.
        unsafe { cpus::interrupt(*thread.wait()) };
        Ok(sent)
    };
    let (ended, sent) = while_waiting(ram, wait, send)?;
    ensure!(
        sent.class == CALLED && ended.is_err(),
        "{sent:x?} and {ended:x?}"
    );
    let saved = gic.get(Interface(1, top))?;
    ensure!(saved == pending(7), "the VMM reads {saved:#x}");
    Ok(())
}

/// A direct LPI takes a list register that SGIs have left, and otherwise goes to the hypervisor.
pub fn crowded() -> Result<()> {
    let Machine {
        vm,
        ram,
        vcpus: [mut vcpu, _],
        gic,
    } = machine()?;
    let _its = its::create(&vm)?;
    enable_timer(&gic)?;
    its::map_lpi(ram, &mut vcpu)?;
    let device = its::irqfd(&vm, &mut vcpu)?;
    its::route_to_nested(&vm, &mut vcpu, ITSELF as u64)?;
    let registers = list(&mut vcpu)?.count();
    let permit = PERMIT & !ONE_REGISTER | (registers as u64 * ONE_REGISTER);
    for (sgis, expected) in [(registers - 1, [1, 0]), (registers, [0, 1])] {
        let mut code = Vec::new();
        for intid in 0..sgis {
            vcpu.set(x(2 + intid), sgi(intid, &[ITSELF]))?;
            code.push(msr(ICC_SGI1R_EL1, u32::try_from(2 + intid)?));
        }
        code.extend([&WAIT[..], &its::AWAIT_LPI, &TAKE].concat());
        let fates = growth(["direct_lpi_taken", "direct_lpi_returned"], || {
            let wait = || enter(&mut vcpu, permit, &[], &code, FLAG);
            let (mut exit, ()) = while_waiting(ram, wait, || Ok(device.write(1)?))?;
            // A level above may have filled them in another order.
            exit.registers.sort_unstable();
            let kept = exit.registers.iter().copied().filter(|it| *it != 0);
            ensure!(
                kept.eq((0..sgis).map(pending)),
                "{sgis} SGIs leave {exit:x?}"
            );
            Ok(())
        })?;
        ensure!(
            fates == expected,
            "beside {sgis} SGIs, the LPI's fates are {fates:?}"
        );
    }
    Ok(())
}

/// Has vCPU 0's hypervisor take its guest's timer interrupt, with the EOI mode that Linux uses.
fn enable_timer(gic: &Gic) -> Result<()> {
    let control = gic.get(Interface(0, ICC_CTLR_EL1))?;
    for (register, value) in [
        (Distributor(GICD_IIDR), gic.get(Distributor(GICD_IIDR))?),
        (Distributor(GICD_CTLR), DISTRIBUTOR_ON.into()),
        (Redistributor(0, IGROUPR), 1 << TIMER),
        (Redistributor(0, ISENABLER), 1 << TIMER),
        (Interface(0, ICC_CTLR_EL1), control | 2),
        (Interface(0, ICC_PMR_EL1), 0xf0),
        (Interface(0, ICC_IGRPEN1_EL1), 1),
    ] {
        gic.set(register, value)?;
    }
    Ok(())
}

pub fn timer() -> Result<()> {
    const AWAIT: [u32; 3] = [
        mrs(1, ICC_HPPIR1_EL1),
        0xf10f_fc3f, // cmp x1, #1023
        0x54ff_ffc0, // b.eq .-8
    ];
    let Machine {
        vcpus: [mut vcpu, _],
        gic,
        ..
    } = machine()?;
    enable_timer(&gic)?;
    let code = [&FIRE_TIMER[..], &AWAIT].concat();
    let exit = enter(&mut vcpu, PERMIT | THE_TIMER, &[], &code, 0)?;
    let linked = pending(TIMER) | HARDWARE | (TIMER as u64) << 32;
    exit.expect(CALLED, &[linked], true)
}

/// Any outcome will do, as long as the vCPU comes back and the kernel has no complaint.
pub fn random() -> Result<()> {
    const STORE_WORD: [u32; 2] = [
        0x1280_0001, // mov w1, #-1
        0xb900_0001, // str w1, [x0]
    ];
    let mut state = 0x9e37_79b9_7f4a_7c15_u64;
    let mut random = || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        state
    };
    let Machine {
        vcpus: [mut vcpu, _],
        gic,
        ..
    } = machine()?;
    enable_timer(&gic)?;
    let mut grants = 0;
    for _ in 0..100 {
        let permit = (random() | VALID & random()) >> 32 << 32 & !USED;
        // Most name an interrupt that the permit could name too.
        let registers = [(); 4].map(|()| match random() % 4 {
            0 => random(),
            1 => random() & !0x1fe0_ffff_ffe0,
            _ => 0,
        });
        let mut code = Vec::new();
        for _ in 0..4 {
            code.extend([&[SEND][..], &[SEND], &TAKE, &FIRE_TIMER][usize::try_from(random() % 4)?]);
        }
        let value = sgi(usize::try_from(random() % 16)?, &[ITSELF]);
        grants += u32::from(enter(&mut vcpu, permit, &registers, &code, value)?.is_used);
        // A timer that has been granted stays active, and one that has not would end every entry.
        vcpu.set(CNTV_CTL_EL0, 0)?;
        vcpu.execute(Hypervisor, &STORE_WORD, redistributor(0, ICACTIVER))?;
    }
    ensure!(grants >= 5, "only {grants} permits were used");
    Ok(())
}
