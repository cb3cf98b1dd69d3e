//! Turns levels and their devices into nodes.

use nestvm_protocol::{
    Application, Client, Device, El2, FileId, Guest, Installer, LevelConfig, Machine, Memory,
    Network, Node, NodeId, Purpose, Reports, Role, Server, SveLength, Vcpus, Vhost, VmmKind,
    Worker,
};

use super::boot_args;
use super::devices::{StackDevices, add_own_scratch_disk, gains_by_vhost};
use super::facts::{Facts, FileSpec};
use super::layout::Level;
use super::request::StackRequest;
use super::workloads::Need;
use crate::host::Host;
use crate::options::Kernel;

const SIBLING_MIB: u32 = 128;
/// With a distribution's kernel.
const LARGE_SIBLING_MIB: u32 = 320;

pub struct Tree {
    pub machine: Option<Machine>,
    pub root: Node,
    pub files: Vec<FileSpec>,
}

struct Builder<'a> {
    request: &'a StackRequest,
    levels: &'a [Level],
    kernels: &'a [Kernel],
    devices: &'a StackDevices<'a>,
    facts: &'a Facts,
    files: Vec<FileSpec>,
}

/// `kernels` has the one that each of `levels` boots.
pub fn grow(
    request: &StackRequest,
    levels: &[Level],
    kernels: &[Kernel],
    devices: &StackDevices,
    facts: &Facts,
) -> Tree {
    let mut builder = Builder {
        request,
        levels,
        kernels,
        devices,
        facts,
        files: Vec::new(),
    };
    let is_emulated = facts.host == Host::Emulator;
    Tree {
        machine: is_emulated.then(|| builder.machine(NodeId::HOST, levels[0].config.clone(), None)),
        root: builder.first_node(0),
        files: builder.files,
    }
}

impl Builder<'_> {
    fn first_node(&mut self, level: usize) -> Node {
        let (request, depth) = (self.request, self.request.depth());
        let mut devices = self.devices.of_level(level);
        if request.check.is_some() && (1..depth).contains(&level) {
            // In a check, every guest does block I/O.
            add_own_scratch_disk(&mut devices);
        }
        let mut node = self.node(NodeId::first(level), devices);
        if level < depth {
            let below = level + 1;
            let first = self.first_node(below);
            node.guests.push(self.served_guest(first));
            for place in (1..=request.peers).filter(|_| below == depth) {
                let id = NodeId {
                    level: below,
                    index: place.into(),
                };
                let peer = self.node(id, self.devices.of_peer(place));
                node.guests.push(self.served_guest(peer));
            }
            node.guests
                .extend(request.has_siblings.then(|| self.sibling(below)));
        }
        node.client = self.client_at(&node);
        node
    }

    /// With its level's settings, and the servers that the workloads need.
    fn served_guest(&mut self, node: Node) -> Guest {
        let level = &self.levels[node.id.level];
        let servers = self.devices.servers_for(&node);
        let mut guest = self.guest(node, level.config.clone());
        if servers.contains(&Server::Vsock) && gains_by_vhost(level) {
            guest.vsock = Vhost::Preferred;
        }
        Guest { servers, ..guest }
    }

    /// An application's client is where its I/O ends, or beside its work if it has no server.
    fn client_at(&self, node: &Node) -> Option<Client> {
        let (request, application) = (self.request, self.request.application?);
        let network = self.facts.network.filter(|_| application.server.is_some());
        let level = network.map_or(request.depth(), |_| request.end_of_io());
        // A real host has no disks of the stack's, and takes the file.
        let own_disk = node.disk_for(Purpose::Root).map(|disk| &disk.path);
        let image = own_disk.or(request.attached.image.as_ref().map(|it| &it.base.disk));
        (node.id.level == level).then(|| Client {
            ready: application.ready.clone(),
            run: application.client.clone(),
            check: application.check.clone(),
            server: network.map(Network::deepest),
            env: request.attached.env_over_image(),
            image: network.and(image.cloned()),
        })
    }

    /// It boots its neighbour's kernel. The deepest has no SVE, so that both kinds take turns.
    fn sibling(&mut self, level: usize) -> Guest {
        let config = LevelConfig {
            vcpus: Vcpus(1),
            memory: Memory::at_least(match self.kernels[level].is_minimal() {
                true => SIBLING_MIB,
                false => LARGE_SIBLING_MIB,
            }),
            el2: El2::Off,
            sve_vl: match level == self.request.depth() {
                true => SveLength::Off,
                false => SveLength::Longest,
            },
            ..self.levels[level].config.clone()
        };
        let mut devices = Vec::new();
        add_own_scratch_disk(&mut devices);
        let node = self.node(NodeId { level, index: 1 }, devices);
        self.guest(node, config)
    }

    fn node(&mut self, id: NodeId, devices: Vec<Device>) -> Node {
        let request = self.request;
        Node {
            id,
            role: self.role(id),
            devices,
            client: None,
            reports: Reports {
                symbols: request.is_profiled && id != NodeId::HOST,
                trap_log: request.is_profiled && id == NodeId::HOST,
                health: request.needs(Need::HealthReports),
            },
            guests: Vec::new(),
        }
    }

    fn role(&mut self, id: NodeId) -> Role {
        let request = self.request;
        if let Some(check) = &request.check {
            return Role::Check(check.clone());
        }
        match (request.depth() - id.level, request.needs(Need::GuestToTime)) {
            (0, true) => Role::WarmUp,
            (1, true) => Role::TimeGuest,
            (0, false) => Role::Work(Worker {
                starts_init: request.attached.starts_init,
                env: request.attached.env_over_image(),
                // A measured command must be able to hear that it is to end.
                accepts_sessions: request.accepts_sessions || request.attached.is_writable(),
                has_peers: request.peers > 0,
                switches: (request.variant.as_ref()).map(|variant| variant.at(id.level).clone()),
                installer: request.needs(Need::Packages).then(|| Installer {
                    mkfs: self.file(FileSpec::Mkfs),
                    packages: self.file(FileSpec::Packages),
                }),
                application: request.application.map(|given| Application {
                    setup: given.setup.clone(),
                    server: given.server.clone(),
                    mkfs: given.disk_mib.map(|_| self.file(FileSpec::Mkfs)),
                    fewest_ops: given.fewest_ops,
                }),
            }),
            _ => Role::Forward,
        }
    }

    fn guest(&mut self, node: Node, config: LevelConfig) -> Guest {
        let (request, level) = (self.request, node.id.level);
        let vmm = &self.levels[level].vmm;
        let has_system = request.attached.has_system() || request.needs(Need::GuestToTime);
        Guest {
            vmm: vmm.kind,
            program: (!vmm.kind.is_own()).then(|| self.file(FileSpec::Vmm(vmm.clone()))),
            machine: self.machine(node.id, config, Some(vmm.kind)),
            vsock: match vmm.kind.traits().serves_vsock {
                true => Vhost::No,
                false => Vhost::Required,
            },
            // KVM updates it whenever it loads a vCPU, so it is only for a guest that may look.
            steal_time: level == request.depth() && has_system,
            has_balloon: request.needs(Need::Balloons),
            switches: (request.variant.as_ref()).map(|variant| variant.at(level - 1).clone()),
            servers: Vec::new(),
            node,
        }
    }

    fn machine(&mut self, id: NodeId, config: LevelConfig, vmm: Option<VmmKind>) -> Machine {
        let (request, kernel) = (self.request, &self.kernels[id.level]);
        let modules = FileSpec::Modules {
            kernel: kernel.clone(),
            for_system: id.level == request.depth() && request.needs_system(),
        };
        let has_modules = !matches!(kernel, Kernel::Built { .. })
            && self.facts.of(&modules).is_none_or(|found| found.bytes > 0);
        let is_debugged = request.debugged_level.map(NodeId::first) == Some(id);
        Machine {
            kernel: self.file(FileSpec::Kernel(kernel.clone())),
            modules: has_modules.then(|| self.file(modules)),
            initramfs: self.file(FileSpec::Initramfs),
            boot_args: boot_args::of(&config, vmm, is_debugged),
            config,
            is_debugged,
        }
    }

    fn file(&mut self, spec: FileSpec) -> FileId {
        let known = self.files.iter().position(|known| *known == spec);
        FileId(known.unwrap_or_else(|| {
            self.files.push(spec);
            self.files.len() - 1
        }))
    }
}
