//! One virtual processor: its features, its first state and its run loop.

use std::mem::offset_of;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use kvm_bindings::{
    KVM_EXIT_ARM_NISV, KVM_REG_ARM_CORE, KVM_REG_ARM64, KVM_REG_ARM64_SVE, KVM_REG_ARM64_SYSREG,
    KVM_REG_SIZE_U64, KVM_REG_SIZE_U512, KVM_SYSTEM_EVENT_RESET, KVM_SYSTEM_EVENT_SHUTDOWN,
    kvm_vcpu_init, user_pt_regs,
};
use kvm_ioctls::{VcpuExit, VcpuFd};

use super::vm::Vm;
use crate::base::ending::Ending;
use crate::base::layout::PCI_BARS;
use crate::config::{VmConfig, feature};
use crate::devices::bus::Bus;

// Newer than kvm-bindings.
const KVM_EXIT_ARM_LDST64B: u32 = 42;
/// The nestvm series' own.
const KVM_EXIT_ARM_ITS_ROUTE: u32 = 0x4e56;

const UNDECODABLE: &str =
    "the guest accessed an address outside RAM with an instruction that KVM cannot emulate";

const X0: u64 = core_register(offset_of!(user_pt_regs, regs));
pub const PC: u64 = core_register(offset_of!(user_pt_regs, pc));
const MPIDR_EL1: u64 = system_register(3, 0, 0, 0, 5);
pub const SVE_LENGTHS: u64 = KVM_REG_ARM64 | KVM_REG_SIZE_U512 | KVM_REG_ARM64_SVE as u64 | 0xffff;

pub const fn core_register(offset: usize) -> u64 {
    KVM_REG_ARM64 | KVM_REG_SIZE_U64 | KVM_REG_ARM_CORE as u64 | (offset as u64 / 4)
}

/// A system register's number, as the architecture gives it.
pub const fn encoding(op0: u64, op1: u64, crn: u64, crm: u64, op2: u64) -> u64 {
    op0 << 14 | op1 << 11 | crn << 7 | crm << 3 | op2
}

pub const fn system_register(op0: u64, op1: u64, crn: u64, crm: u64, op2: u64) -> u64 {
    let class = KVM_REG_ARM64 | KVM_REG_SIZE_U64 | KVM_REG_ARM64_SYSREG as u64;
    class | encoding(op0, op1, crn, crm, op2)
}

pub struct Vcpu {
    pub fd: VcpuFd,
    pub index: u32,
    /// It has a snapshot's state, and has not been in `KVM_RUN` yet.
    pub is_newly_restored: bool,
    vm: Arc<Vm>,
}

impl Vcpu {
    /// Some registers describe the whole machine, so all vCPUs exist before any is initialised.
    pub fn create_all(vm: &Arc<Vm>, config: &VmConfig) -> Result<Vec<Self>> {
        let (count, features) = (config.machine_config.vcpu_count, config.vcpu_features()?);
        let create = |index: u32| {
            let fd = vm.fd.create_vcpu(index.into());
            fd.with_context(|| format!("KVM cannot create vCPU {index}"))
        };
        let fds = (0..count).map(create).collect::<Result<Vec<_>>>()?;
        (0..)
            .zip(fds)
            .map(|(index, fd)| Self::initialise(vm, fd, index, features, config.nested.sve_vl))
            .collect()
    }

    fn initialise(
        vm: &Arc<Vm>,
        fd: VcpuFd,
        index: u32,
        features: u32,
        sve_vl: Option<u32>,
    ) -> Result<Self> {
        let mut init = kvm_vcpu_init::default();
        vm.fd
            .get_preferred_target(&mut init)
            .context("KVM names no processor type")?;
        init.features[0] = features | u32::from(index > 0) << feature::POWER_OFF;
        fd.vcpu_init(&init)
            .context("KVM refuses this combination of `nested` settings and vcpu_features")?;

        let vcpu = Self {
            fd,
            index,
            is_newly_restored: false,
            vm: vm.clone(),
        };
        if features & 1 << feature::SVE != 0 {
            sve_vl.map_or(Ok(()), |bits| vcpu.limit_vector_length(bits))?;
            (vcpu.fd.vcpu_finalize(&feature::SVE.cast_signed())).context("cannot turn SVE on")?;
        }
        Ok(vcpu)
    }

    /// KVM takes only the host's own set of lengths, cut off at one of them.
    fn limit_vector_length(&self, bits: u32) -> Result<()> {
        let mut bitmap = [0; 64];
        self.fd
            .get_one_reg(SVE_LENGTHS, &mut bitmap)
            .context("cannot read the SVE lengths")?;
        let offered = u16::from_le_bytes([bitmap[0], bitmap[1]]);
        let lengths = (0..16)
            .filter(|bit| offered >> bit & 1 != 0)
            .map(|bit| 128 * (bit + 1));
        let lengths: Vec<u32> = lengths.collect();
        ensure!(
            lengths.contains(&bits),
            "this host has no {bits}-bit SVE vectors; set nested.sve_vl to one of {lengths:?}"
        );
        bitmap.fill(0);
        bitmap[..2].copy_from_slice(&(offered & u16::MAX >> (16 - bits / 128)).to_le_bytes());
        self.fd
            .set_one_reg(SVE_LENGTHS, &bitmap)
            .map(drop)
            .context("cannot set the SVE vector length")
    }

    pub fn register(&self, id: u64) -> Result<u64, kvm_ioctls::Error> {
        let mut value = [0; 8];
        self.fd.get_one_reg(id, &mut value)?;
        Ok(u64::from_le_bytes(value))
    }

    pub fn mpidr(&self) -> Result<u64> {
        self.register(MPIDR_EL1).context("cannot read MPIDR_EL1")
    }

    /// KVM's reset has already chosen EL1 or EL2, and masked interrupts.
    pub fn start_at(&self, entry: u64, argument: u64) -> Result<()> {
        for (id, value) in [(PC, entry), (X0, argument)] {
            self.fd
                .set_one_reg(id, &value.to_le_bytes())
                .context("cannot set the boot registers")?;
        }
        Ok(())
    }

    /// The byte that makes `run` return at once. It lives as long as this vCPU.
    pub fn immediate_exit_flag(&mut self) -> *mut u8 {
        &raw mut self.fd.get_kvm_run().immediate_exit
    }

    /// The access may be that of a guest further down, which must not be able to end this one.
    fn skip_access_to_bar(&mut self) -> Result<bool> {
        // SAFETY: both exits that lead here fill this member.
        let address = unsafe { self.fd.get_kvm_run().__bindgen_anon_1.arm_nisv.fault_ipa };
        if PCI_BARS.offset_of(address).is_none() {
            return Ok(false);
        }
        self.skip_access(&self.vm.ram)?;
        Ok(true)
    }

    /// Runs until the guest ends, or a signal arrives.
    pub fn run(&mut self, bus: &Bus) -> Result<Option<Ending>> {
        let failure = loop {
            match self.fd.run() {
                Ok(VcpuExit::MmioRead(address, data)) => bus.read(address, data),
                Ok(VcpuExit::MmioWrite(address, data)) => bus.write(address, data),
                Ok(VcpuExit::SystemEvent(KVM_SYSTEM_EVENT_SHUTDOWN, _)) => {
                    return Ok(Some(Ending::PoweredOff));
                }
                Ok(VcpuExit::SystemEvent(KVM_SYSTEM_EVENT_RESET, _)) => {
                    return Ok(Some(Ending::Rebooted));
                }
                Ok(VcpuExit::Unsupported(KVM_EXIT_ARM_ITS_ROUTE)) => {
                    bus.route_watchers.iter().for_each(|watcher| watcher());
                }
                Ok(VcpuExit::Unsupported(KVM_EXIT_ARM_NISV | KVM_EXIT_ARM_LDST64B)) => {
                    if !self.skip_access_to_bar()? {
                        break UNDECODABLE.into();
                    }
                }
                Ok(exit) => break format!("unexpected exit {exit:?}"),
                Err(error) => match error.errno() {
                    libc::EINTR => return Ok(None),
                    libc::ENOEXEC => break "the guest jumped to an address outside RAM".into(),
                    libc::ENOSYS => break UNDECODABLE.into(),
                    _ => break format!("KVM_RUN: {error}"),
                },
            }
        };
        match self.register(PC) {
            Ok(pc) => bail!("vCPU {} failed at {pc:#x}: {failure}", self.index),
            Err(_) => bail!("vCPU {} failed: {failure}", self.index),
        }
    }
}
