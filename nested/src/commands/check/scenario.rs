//! Chooses the stacks of a check, within what the user has left open.

use anyhow::Result;
use nestvm_protocol::check::{FpCheck, Machine, Phase};
use nestvm_protocol::{Entry, Guest, SveLength};

use crate::host::Host;
use crate::stack::{Launch, Launcher, Level, Needs};
use crate::variant::Variant;

/// The depth of the stack that has siblings and a second vCPU. In a deeper one they cost many
/// minutes on the emulator: KVM keeps only two shadow stage-2 tables per vCPU, and L2 and L3 need both.
const CROWDED_DEPTH: usize = 2;

const SIBLING_MIB: u32 = 128;
/// A sibling's RAM, initrd and disk, and its neighbour's disk.
const SIBLING_COST_MIB: u32 = SIBLING_MIB + 48;

/// The shortest vectors that have bits beyond those of the V registers.
const DEEPEST_SVE_BITS: u16 = 256;
const DOUBLINGS_TO_LONGEST: usize = 3;

/// One stack, ready to run the check.
pub struct Scenario {
    pub launch: Launch,
    pub phase_names: Vec<String>,
    /// Every machine but L0, with the vectors that it was given.
    pub guests: Vec<(Machine, SveLength)>,
}

/// The stack that the user described, and a shallower one if that is too deep for siblings.
pub fn thorough(
    mut launcher: Launcher,
    variants: &[Variant],
    cycles: Option<u32>,
) -> Result<Vec<Scenario>> {
    let mut stacks = vec![launcher.only_stack()?.to_vec()];
    let depth = stacks[0].len() - 1;
    let described = launcher.described(depth);
    if depth > CROWDED_DEPTH {
        stacks.push(stacks[0][..=CROWDED_DEPTH].to_vec());
    }
    if described.iter().all(|level| level.sve_vl.is_none()) {
        halve_vectors_at_each_level(&mut stacks[0]);
    }

    let last = stacks.len() - 1;
    let crowded = &mut stacks[last];
    let siblings = crowded.len() - 1;
    if described.iter().all(|level| level.vcpus.is_none()) {
        crowded.iter_mut().for_each(|level| level.vcpus = 2);
    }
    for (hosted, level) in (0..).zip(crowded.iter_mut().rev()) {
        level.memory_mib += hosted * SIBLING_COST_MIB;
    }

    launcher.reshape(stacks);
    let scenario = |(index, launch)| {
        let siblings = if index == last { siblings } else { 0 };
        Scenario::new(launch, variants, cycles, siblings)
    };
    let launches = launcher.prepare(&needs())?;
    Ok(launches.into_iter().enumerate().map(scenario).collect())
}

/// The stack just as it is described.
pub fn plain(launcher: &Launcher, variants: &[Variant], cycles: u32) -> Result<Scenario> {
    let launch = launcher.prepare_one(&needs())?;
    Ok(Scenario::new(launch, variants, Some(cycles), 0))
}

fn needs() -> Needs {
    Needs {
        variant: Some(Variant::default()),
        repeatable: true,
        ..Default::default()
    }
}

/// A real host keeps its own length, and the halving starts from there.
fn halve_vectors_at_each_level(levels: &mut [Level]) {
    let doublings = DOUBLINGS_TO_LONGEST.min(levels.len() - 1);
    for level in levels.iter_mut() {
        level.sve = SveLength::Half;
    }
    levels[0].sve = SveLength::Bits(DEEPEST_SVE_BITS << doublings);
}

impl Scenario {
    /// Levels 1 to `siblings` get a sibling each.
    fn new(mut launch: Launch, variants: &[Variant], cycles: Option<u32>, siblings: usize) -> Self {
        let plan = &mut launch.plan;
        for guest in &mut plan.guests {
            guest.scratch_disk = true;
        }
        let sibling = |(level, neighbour): (usize, &Guest)| {
            let guest = Guest {
                // A path of this machine's would make equal checks differ.
                kernel: Default::default(),
                modules: None,
                vcpus: 1,
                memory_mib: SIBLING_MIB,
                entry: Entry::El1,
                sve: if level == siblings {
                    SveLength::Off
                } else {
                    SveLength::Longest
                },
                ..neighbour.clone()
            };
            (level, guest)
        };
        let held = |variant: &Variant| Phase::Held(variant.switches(plan.guests.len()));
        let host = launch.reach.host;
        let check = FpCheck {
            phases: variants.iter().map(held).chain([Phase::Flipping]).collect(),
            cycles: cycles.unwrap_or(match host {
                Host::Emulator => 1,
                Host::Kvm => 100,
            }),
            siblings: (1..=siblings).zip(&plan.guests).map(sibling).collect(),
            is_sibling: false,
            host_is_real: host != Host::Emulator,
        };

        let given = |sibling| {
            move |(level, guest): (usize, &Guest)| (Machine { level, sibling }, guest.sve)
        };
        let main_guests = (1..).zip(&plan.guests).map(given(false));
        let sibling_guests = (1..).zip(check.siblings.values()).map(given(true));
        let guests = main_guests.chain(sibling_guests).collect();
        plan.check = Some(check);
        let names = variants.iter().map(Variant::to_string);
        Self {
            launch,
            phase_names: names.chain(["flipping".into()]).collect(),
            guests,
        }
    }
}
