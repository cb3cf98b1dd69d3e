//! A VM with EL2 on bare KVM, whose vCPUs run a few instructions at a time.

use std::mem::offset_of;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use anyhow::{Context, Result, bail};
use kvm_bindings::{
    KVM_ARM_VCPU_HAS_EL2, kvm_userspace_memory_region, kvm_vcpu_init, user_pt_regs,
};
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd, VmFd};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous};

use super::gic::Gic;
use super::registers::{core_register, system_register, x};
use crate::hypervisor::{HCR, NESTED_PSTATE, RAM, SERIAL, VTCR};

pub const PAGE: u64 = 4 << 10;
pub const BLOCK: u64 = 2 << 20;
const RAM_BYTES: usize = 16 << 20;

// The first block is the same for the nested guest as for its hypervisor.
const VECTORS: u64 = RAM;
const CODE: u64 = RAM + PAGE;
pub const STAGE_2: u64 = RAM + 4 * PAGE;
pub const BLOCKS: u64 = RAM + 5 * PAGE;

pub const HCR_EL2: u64 = system_register(4, 1, 1, 0);
pub const VTTBR_EL2: u64 = system_register(4, 2, 1, 0);
pub const VTCR_EL2: u64 = system_register(4, 2, 1, 2);
const VBAR_EL2: u64 = system_register(4, 12, 0, 0);
pub const PC: u64 = core_register(offset_of!(user_pt_regs, pc));
pub const PSTATE: u64 = core_register(offset_of!(user_pt_regs, pstate));

/// The attributes of a page at stage 2 that allow everything.
pub const ANY_ACCESS: u64 = 0x7ff;

/// `ldr x0, [x0]`
pub const LOAD: u32 = 0xf940_0000;
/// `str x0, [x0]`
pub const STORE: u32 = 0xf900_0000;
pub const TLBI_IPAS2E1IS: u32 = 0xd50c_8020;
pub const TLBI_VMALLS12E1IS: u32 = 0xd50c_83df;

/// A block of the nested guest's, and two of its hypervisor's that can lie behind it.
pub const WINDOW: u64 = RAM + BLOCK;
pub const OLD: u64 = RAM + 2 * BLOCK;
pub const NEW: u64 = RAM + 3 * BLOCK;
/// A block for a check's own tables.
pub const TABLES: u64 = RAM + 7 * BLOCK;

/// `str x0, [x9]`
const REPORT: u32 = 0xf900_0120;
/// `mrs x0, esr_el2; str x0, [x9, #8]`
const REPORT_EXCEPTION: [u32; 2] = [0xd53c_5200, 0xf900_0520];

#[derive(Clone, Copy)]
pub enum Level {
    Hypervisor,
    Nested,
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    /// With `x0`.
    Done(u64),
    /// One that the hypervisor took, with its syndrome.
    Exception(u64),
}

#[derive(Clone, Copy)]
pub struct Ram(NonNull<u8>);

// SAFETY: the mapping is never freed, and holds no Rust value.
unsafe impl Send for Ram {}

impl Ram {
    pub fn new() -> Result<Self> {
        let length = NonZeroUsize::new(RAM_BYTES).expect("it is not zero");
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel chooses the address, so no mapping is replaced.
        let start = unsafe { mmap_anonymous(None, length, access, MapFlags::MAP_PRIVATE) }?;
        Ok(Self(start.cast()))
    }

    /// Makes this the VM's slot 0.
    pub fn give_to(self, vm: &VmFd, flags: u32) -> Result<()> {
        let slot = kvm_userspace_memory_region {
            slot: 0,
            flags,
            guest_phys_addr: RAM,
            memory_size: RAM_BYTES as u64,
            userspace_addr: self.host_address(RAM) as u64,
        };
        // SAFETY: the mapping has that size, and is never freed.
        Ok(unsafe { vm.set_user_memory_region(slot) }?)
    }

    pub fn host_address(self, address: u64) -> *mut u8 {
        let offset = usize::try_from(address - RAM).ok();
        (self.0.as_ptr()).wrapping_add(offset.filter(|it| *it < RAM_BYTES).expect("it is RAM"))
    }

    pub fn write<T>(self, address: u64, value: T) {
        // SAFETY: callers pass aligned addresses, so the value lies within the mapping too.
        unsafe { self.host_address(address).cast::<T>().write_volatile(value) };
    }

    pub fn read(self, address: u64) -> u64 {
        // SAFETY: as for `write`.
        unsafe { self.host_address(address).cast::<u64>().read_volatile() }
    }

    /// Makes these pages resident, with `value` at the start of each.
    pub fn fill(self, address: u64, pages: u64, value: u64) {
        (0..pages).for_each(|page| self.write(address + page * PAGE, value));
    }

    pub fn advise(self, address: u64, bytes: u64, advice: MmapAdvise) -> Result<()> {
        let start = NonNull::new(self.host_address(address).cast()).expect("it is mapped");
        // SAFETY: the mapping holds no Rust value.
        Ok(unsafe { madvise(start, bytes.try_into()?, advice) }?)
    }

    /// Frees one page, which then holds zeros.
    pub fn discard(self, address: u64) -> Result<()> {
        self.advise(address, PAGE, MmapAdvise::MADV_DONTNEED)
    }

    fn write_code(self, address: u64, code: &[u32]) {
        let places = (address..).step_by(4);
        places
            .zip(code)
            .for_each(|(at, word)| self.write(at, *word));
    }

    /// Has stage 2 lead the nested guest's block at `address` to `target`. No TLBI follows.
    pub fn map_block(self, address: u64, target: u64) {
        self.write(BLOCKS + (address - RAM) / BLOCK * 8, target | 0x7fd);
    }

    /// Likewise, to a table of pages.
    pub fn map_table(self, address: u64, table: u64) {
        self.write(BLOCKS + (address - RAM) / BLOCK * 8, table | 3);
    }
}

pub struct Machine {
    pub vm: VmFd,
    pub ram: Ram,
    pub vcpus: [Vcpu; 2],
    pub gic: Gic,
}

impl Machine {
    /// `flags` are those of its RAM's slot, which is slot 0.
    pub fn new(flags: u32) -> Result<Self> {
        let vm = Kvm::new()?.create_vm()?;
        let ram = Ram::new()?;
        ram.give_to(&vm, flags)?;
        (0..16).for_each(|index| ram.write_code(VECTORS + index * 0x80, &REPORT_EXCEPTION));
        // The devices' GiB, and a table for that of the RAM.
        ram.write(STAGE_2 + 8, 0x4000_04c1_u64);
        ram.write(STAGE_2 + 16, BLOCKS | 3);
        ram.map_block(RAM, RAM);

        let create = |index| Vcpu::new(&vm, ram, index, 1 << KVM_ARM_VCPU_HAS_EL2);
        let vcpus = [create(0)?, create(1)?];
        let gic = Gic::new(&vm).context("cannot create the GIC")?;
        for vcpu in &vcpus {
            for (id, value) in [
                (HCR_EL2, HCR),
                (VTCR_EL2, VTCR),
                (VTTBR_EL2, STAGE_2),
                (VBAR_EL2, VECTORS),
                (x(9), SERIAL),
            ] {
                vcpu.set(id, value)?;
            }
        }
        Ok(Self {
            vm,
            ram,
            vcpus,
            gic,
        })
    }
}

pub struct Vcpu {
    pub fd: VcpuFd,
    ram: Ram,
    code: u64,
}

impl Vcpu {
    pub fn new(vm: &VmFd, ram: Ram, index: u64, features: u32) -> Result<Self> {
        let (fd, mut init) = (vm.create_vcpu(index)?, kvm_vcpu_init::default());
        vm.get_preferred_target(&mut init)?;
        init.features[0] = features;
        fd.vcpu_init(&init)?;
        let code = CODE + index * PAGE;
        Ok(Self { fd, ram, code })
    }

    pub fn get(&self, id: u64) -> Result<u64> {
        let mut bytes = [0; 8];
        self.fd.get_one_reg(id, &mut bytes)?;
        Ok(u64::from_le_bytes(bytes))
    }

    pub fn set(&self, id: u64, value: u64) -> Result<()> {
        self.fd.set_one_reg(id, &value.to_le_bytes())?;
        Ok(())
    }

    pub fn execute(&mut self, level: Level, code: &[u32], x0: u64) -> Result<Outcome> {
        self.ram.write_code(self.code, &[code, &[REPORT]].concat());
        let state = match level {
            Level::Hypervisor => NESTED_PSTATE + 4,
            Level::Nested => NESTED_PSTATE,
        };
        for (id, value) in [(PSTATE, state), (PC, self.code), (x(0), x0)] {
            self.set(id, value)?;
        }
        self.go_on()
    }

    /// The word at `address`, which must not fault to the hypervisor.
    pub fn load(&mut self, level: Level, address: u64) -> Result<u64> {
        match self.execute(level, &[LOAD], address)? {
            Outcome::Done(value) => Ok(value),
            Outcome::Exception(syndrome) => bail!("{address:#x} faults with {syndrome:#x}"),
        }
    }

    /// Whether the access faults to the hypervisor, or a write goes to the VMM.
    pub fn faults(&mut self, level: Level, access: u32, address: u64) -> Result<bool> {
        let outcome = self.execute(level, &[access], address)?;
        Ok(matches!(outcome, Outcome::Exception(_)))
    }

    pub fn go_on(&mut self) -> Result<Outcome> {
        let outcome = match self.fd.run()? {
            VcpuExit::MmioWrite(SERIAL, x0) => Outcome::Done(u64::from_le_bytes(x0.try_into()?)),
            VcpuExit::MmioWrite(_, x0) => Outcome::Exception(u64::from_le_bytes(x0.try_into()?)),
            other => bail!("the vCPU has stopped with {other:?}"),
        };
        self.finish_write();
        Ok(outcome)
    }

    /// KVM steps past a write to a device only in the next `KVM_RUN`.
    pub fn finish_write(&mut self) {
        self.fd.set_kvm_immediate_exit(1);
        let _ = self.fd.run();
        self.fd.set_kvm_immediate_exit(0);
    }
}
