//! What it costs when the host takes a page, with `exact_tlbi` and `shadow_rmap`.

use std::thread;

use anyhow::{Result, ensure};
use nix::sys::mman::MmapAdvise;

use super::counts::growth;
use super::machine::Level::{Hypervisor, Nested};
use super::machine::{BLOCK, Machine, NEW, OLD, PAGE, Vcpu, WINDOW};
use crate::hypervisor::RAM;

pub const FLUSHES: &str = "vmid_tlb_flush";
pub const DROPPED: &str = "shadow_pages_dropped";

pub fn exact_tlbi() -> Result<()> {
    let Machine {
        ram,
        vcpus: [mut vcpu, _],
        ..
    } = Machine::new(0)?;
    ram.fill(OLD, 2, 1);
    ram.fill(NEW, 1, 1);
    vcpu.load(Hypervisor, OLD)?;
    vcpu.load(Hypervisor, OLD + PAGE)?;
    let [unused] = growth([FLUSHES], || ram.discard(NEW))?;
    let [used] = growth([FLUSHES], || ram.discard(OLD))?;
    ensure!(
        [unused, used] == [0, 1],
        "an unused page takes {unused} flushes, and a used one {used}"
    );
    ensure!(vcpu.load(Hypervisor, OLD)? == 0, "the page has stayed");
    Ok(())
}

/// For a guest of a host that holds the block in pieces, and drops only those that a range names.
pub fn removed_block() -> Result<()> {
    let Machine {
        ram,
        vcpus: [mut vcpu, _],
        ..
    } = Machine::new(0)?;
    let last = OLD + BLOCK - PAGE;
    ram.advise(OLD, BLOCK, MmapAdvise::MADV_HUGEPAGE)?;
    ram.fill(OLD, BLOCK / PAGE, 1);
    vcpu.load(Hypervisor, RAM)?;
    let [exits] = growth(["exits"], || vcpu.load(Hypervisor, OLD).map(drop))?;
    let [later] = growth(["exits"], || vcpu.load(Hypervisor, last).map(drop))?;
    ensure!(later < exits, "the pages are not in one block");
    // The first removes the block, so the second finds nothing to invalidate.
    ram.discard(OLD)?;
    ram.discard(last)?;
    ensure!(
        vcpu.load(Hypervisor, last)? == 0,
        "a part of the block has stayed"
    );
    Ok(())
}

/// One page costs one entry and one flush, however much the nested guest uses.
pub fn one_page() -> Result<()> {
    let Machine {
        ram,
        vcpus: [mut vcpu, _],
        ..
    } = Machine::new(0)?;
    for blocks in [1, 5] {
        ram.fill(OLD, blocks * BLOCK / PAGE, 1);
        (0..blocks).for_each(|block| ram.map_block(WINDOW + block * BLOCK, OLD + block * BLOCK));
        for address in (WINDOW..WINDOW + blocks * BLOCK).step_by(64 << 10) {
            vcpu.load(Nested, address)?;
        }
        let cost = growth([DROPPED, FLUSHES], || ram.discard(OLD))?;
        ensure!(
            cost == [1, 1],
            "{cost:?} pages and flushes, with {blocks} blocks"
        );
        ensure!(vcpu.load(Nested, WINDOW)? == 0, "the page has stayed");
    }
    Ok(())
}

/// Two vCPUs map one page at two addresses at the same time. Both must lose it.
pub fn aliases() -> Result<()> {
    let Machine { ram, mut vcpus, .. } = Machine::new(0)?;
    let addresses = [WINDOW, WINDOW + BLOCK];
    addresses
        .iter()
        .for_each(|address| ram.map_block(*address, NEW));
    for round in 1..=100 {
        ram.discard(NEW)?;
        // This takes the page that was freed, which the alias would otherwise get again.
        ram.write(OLD + round * PAGE, 0_u64);
        ram.write(NEW, round);
        let values = thread::scope(|scope| {
            let read = |(vcpu, address): (&'_ mut Vcpu, u64)| vcpu.load(Nested, address);
            let readers = vcpus
                .iter_mut()
                .zip(addresses)
                .map(|it| scope.spawn(move || read(it)));
            let readers = Vec::from_iter(readers).into_iter();
            readers
                .map(|it| it.join().expect("it does not panic"))
                .collect::<Result<Vec<_>>>()
        })?;
        ensure!(values == [round; 2], "round {round} reads {values:?}");
    }
    Ok(())
}
