//! What a reader must know beside the figures: what they are for, and how far to trust them.

use nestvm_protocol::IoEnd;

use super::change::{FEW_ROUNDS_MARK, NOISE_MARK};
use super::environment::{Clock, Environment};
use super::gather::gather;
use super::key::Key;
use super::numbers::{PARTIAL_MARK, UNSWITCHED_MARK};
use super::view::{Group, Section};
use crate::plan::workloads::{ATTACHED, Need, Payload, Workload};
use crate::term::progress::printable;

/// From here down, an operation is so long that timer ticks weigh on it unevenly.
const DEPTH_OF_UNEVEN_TICKS: usize = 3;

const FOOTNOTES: [(&str, &str); 4] = [
    (
        PARTIAL_MARK,
        "Partial: that level's kernel does not count the traps that it handles inside the world \
         switch.",
    ),
    (
        UNSWITCHED_MARK,
        "That level could not be switched, and behaved the same in every variant.",
    ),
    (
        NOISE_MARK,
        "Not significant: the rounds differ among themselves by as much.",
    ),
    (
        FEW_ROUNDS_MARK,
        "Too few rounds to tell this from chance. One or two rounds are too few for any interval \
         or verdict; measure more, with at least --repeat 5.",
    ),
];

/// Explains those marks that stand in `figures`.
pub fn footnotes<'a>(figures: impl Iterator<Item = &'a String> + Clone) -> Vec<String> {
    let is_used = |mark: &str| figures.clone().any(|text| text.contains(mark));
    let used = FOOTNOTES.iter().filter(|(mark, _)| is_used(mark));
    used.map(|(mark, note)| format!("{mark} {note}")).collect()
}

/// The host, the kernels of all levels, and any VMM but ours.
pub fn heading(section: &Section) -> String {
    let runs = || section.rows().map(|row| row.run);
    let hypervisors = runs()
        .flat_map(|run| &run.levels)
        .map(|level| &level.kernel);
    let kernels = distinct(runs().map(|run| &run.key.kernel).chain(hypervisors));
    let others = runs().filter(|run| run.key.vmm != "nestvm");
    let versions = distinct(others.flat_map(|run| &run.key.vmm_version));
    let Environment {
        host,
        host_description,
        ..
    } = section.environment;
    let host = match host_description.as_str() {
        "" => format!("Host: {host}"),
        description => format!("Host: {host} ({description})"),
    };
    let linux = format!("Linux {}", kernels.join(", "));
    [&[&*host, &*linux], &versions[..]].concat().join(". ") + "."
}

fn distinct<'a>(texts: impl Iterator<Item = &'a String>) -> Vec<&'a str> {
    let same = gather(texts.filter(|text| !text.is_empty()), |text| text);
    same.iter().map(|texts| texts[0].as_str()).collect()
}

/// The processor and the clock.
pub fn conditions(environment: &Environment) -> [&'static str; 2] {
    let processor = match environment.is_emulated() {
        true => {
            "The processor is emulated: the QEMU model that --cpu names. Others trap differently."
        }
        false => "The processor is the host's own.",
    };
    let clock = match environment.clock {
        Clock::Wall if environment.is_emulated() => {
            "Times are wall-clock, but of an emulator: not hardware time."
        }
        Clock::Wall => "Times are wall-clock.",
        Clock::Virtual => "Times are virtual: 1 ns per emulated instruction, not hardware time.",
    };
    [processor, clock]
}

/// What one operation is, where its I/O ends, and what else holds for every row.
pub fn about(group: &Group, environment: &Environment) -> Vec<String> {
    let is_close_call = group.by_depth().iter().any(|rows| {
        let depth = rows[0].run.key.depth;
        environment.is_emulated() && rows.len() > 1 && depth >= DEPTH_OF_UNEVEN_TICKS
    });
    let ticks =
        "From depth 3, how the levels' timer ticks line up moves a figure by up to about 8%.";
    let shared = format!("Every row: {}.", group.shared.join(", "));
    let notes = [
        operation(group.key()).map(|words| format!("Operation: {words}.")),
        end_of_io(group, environment).map(String::from),
        (!group.shared.is_empty()).then_some(shared),
        is_close_call.then(|| ticks.into()),
    ];
    notes.into_iter().flatten().collect()
}

/// `None` for a workload of a later nestvm.
fn operation(key: &Key) -> Option<String> {
    if key.application.is_some() {
        return key.operation.as_deref().map(printable);
    }
    let workload = Workload::named(&key.workload)?;
    let Payload::Block {
        request, is_write, ..
    } = workload.payload
    else {
        return Some(workload.about.into());
    };
    let mut words = format!("One {request} of {} bytes", key.block_size?);
    if is_write {
        words += ", with a flush after each batch";
    }
    if let Some(count) = key.queue_depth.filter(|count| *count > 1) {
        words += &format!(". Batches hold {count}, so the time is not one request's latency");
    }
    Some(words)
}

pub fn end_of_io(group: &Group, environment: &Environment) -> Option<&'static str> {
    // Only a real L0 has storage. Every other level's files are in its memory.
    let may_be_stored = !environment.is_emulated() && group.key().depth == 1;
    let is_at_host = group.key().reach == IoEnd::Host.to_string();
    if group.key().application.is_some() {
        return Some(match is_at_host {
            true => {
                "I/O ends at L0: a server's client runs there, and a disk for /data is a cached file there."
            }
            false => {
                "I/O ends in the last hypervisor: a server's client runs there, and a disk for /data is a cached file there."
            }
        });
    }
    let workload = Workload::named(&group.key().workload)?;
    if *workload == ATTACHED {
        return Some(
            "I/O ends where the stack's options say. The time includes the stack's idle time, and does not repeat.",
        );
    }
    let ends = [
        Need::Snapshots,
        Need::RoomForSnapshot,
        Need::ScratchDisk,
        Need::TcpServer,
        Need::Folder,
        Need::VsockServer,
    ];
    Some(match ends.into_iter().find(|need| workload.needs(*need))? {
        _ if group.key().attached.is_some() => {
            "The disks and the network that the options name end at the host. Without --reach host \
             or `,direct`, a level that relays a disk may answer from its cache. On the emulator, \
             their time is that of this machine, and does not repeat."
        }
        Need::Snapshots | Need::RoomForSnapshot if may_be_stored => {
            "At depth 1 the snapshot is in the host's temporary directory, and cached."
        }
        Need::Snapshots | Need::RoomForSnapshot => {
            "The snapshot is in the last hypervisor's memory."
        }
        Need::ScratchDisk if is_at_host => {
            "The disk is a cached file at L0, and no cache in between answers for it."
        }
        Need::ScratchDisk if may_be_stored => {
            "At depth 1 the disk is a cached file in the host's temporary directory. Deeper, it is \
             in the last hypervisor's memory."
        }
        Need::ScratchDisk => {
            "The disk is in the last hypervisor's memory: no request goes further up."
        }
        Need::TcpServer if is_at_host => "The network crosses every level: the peer runs at L0.",
        Need::TcpServer => "The network crosses one level: the peer runs in the last hypervisor.",
        Need::Folder if is_at_host => {
            "The folder is served at L0, from its cache, and no level in between answers."
        }
        Need::Folder => "The folder is served by the last hypervisor: no request goes further up.",
        _ => "vsock crosses one level: the peer runs in the last hypervisor.",
    })
}
