//! Turns a description into something that can start: a host, images and a plan.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nestvm_images::{Cache, KernelSpec};
use nestvm_protocol::{Attachments, Disk, Guest, Plan, Root};

use super::layout::{Level, lay_out};
use super::settings::{Description, LevelSettings, StackArgs};
use super::values::Kernel;
use crate::host::{self, Host, Publish, Reach};
use crate::progress::{self, Progress};
use crate::variant::Variant;

/// What a command needs of a stack, beyond what the user described.
#[derive(Default)]
pub struct Needs {
    pub scratch_disk: bool,
    /// In force from boot. `None` keeps each kernel's defaults.
    pub variant: Option<Variant>,
    /// Whether an emulated run must repeat exactly.
    pub repeatable: bool,
    /// An emulated instruction takes 2 to this power of nanoseconds, so more makes waits cheaper.
    pub clock_shift: u8,
    pub disks: Vec<Disk>,
    pub root: Option<Root>,
    /// If set, the stack has a network, with these ports.
    pub network: Option<Vec<Publish>>,
}

pub struct Launch {
    pub reach: Reach,
    /// L0 first.
    pub levels: Vec<Level>,
    pub plan: Plan,
    /// L0's kernel, unless the host is real.
    pub emulated_kernel: Option<PathBuf>,
    pub agent: PathBuf,
    pub published: Vec<Publish>,
    pub repeatable: bool,
    pub clock_shift: u8,
    pub timeout: Option<Duration>,
    /// The directory for console logs, if the user named one.
    pub logs: Option<PathBuf>,
    pub cache: PathBuf,
    pub progress: Progress,
}

/// The stacks that a command line describes, checked but not yet built.
pub struct Launcher {
    args: StackArgs,
    description: Description,
    stacks: Vec<Vec<Level>>,
}

impl Launcher {
    pub fn new(args: &StackArgs, default_depths: &[usize]) -> Result<Self> {
        let description = Description::read(args)?;
        let depths = description.depths().unwrap_or(default_depths.to_vec());
        let stacks = depths
            .iter()
            .map(|depth| lay_out(description.levels(*depth)));
        Ok(Self {
            args: args.clone(),
            stacks: stacks.collect::<Result<_>>()?,
            description,
        })
    }

    /// Each stack's levels, shallowest stack first.
    pub fn stacks(&self) -> &[Vec<Level>] {
        &self.stacks
    }

    pub fn only_stack(&self) -> Result<&[Level]> {
        ensure!(
            self.stacks.len() == 1,
            "only `measure` takes a list of depths; give one"
        );
        Ok(&self.stacks[0])
    }

    /// What the user said about each level, before the defaults were filled in.
    pub fn described(&self, depth: usize) -> Vec<LevelSettings> {
        self.description.levels(depth)
    }

    /// Replaces the stacks. Their depths must differ.
    pub fn reshape(&mut self, stacks: Vec<Vec<Level>>) {
        self.stacks = stacks;
    }

    pub fn prepare_one(&self, needs: &Needs) -> Result<Launch> {
        self.only_stack()?;
        Ok(self.prepare(needs)?.remove(0))
    }

    /// Chooses the host and builds any image that is missing.
    pub fn prepare(&self, needs: &Needs) -> Result<Vec<Launch>> {
        let reach = self.choose_host()?;
        let attachments = Attachments {
            disks: needs.disks.clone(),
            root: needs.root,
            network: needs
                .network
                .as_ref()
                .map(|_| reach.host.network())
                .transpose()?,
        };
        let is_this_machine = reach.host == Host::Kvm && self.stacks[0].len() == 1;
        ensure!(
            !is_this_machine || attachments == Attachments::default(),
            "depth 0 is this machine, which keeps its own disks and network; use --depth 1"
        );
        // A mistyped path should not cost a kernel build first.
        for level in self.stacks.iter().flatten() {
            if let Kernel::Image(path) = &level.kernel {
                users_image(path)?;
            }
        }
        let cache = Cache::open()?;
        let userland = nestvm_images::userland(&cache)?;
        let prepare = |levels: &Vec<Level>| {
            let depth = levels.len() - 1;
            let apart = self.stacks.len() > 1;
            let folder = if apart {
                format!("depth-{depth}")
            } else {
                String::new()
            };
            Ok(Launch {
                reach: reach.clone(),
                plan: Plan {
                    level: 0,
                    initramfs: userland.initramfs.clone(),
                    guests: guests(&cache, &levels[1..], needs)?,
                    attachments: attachments.clone(),
                    check: None,
                },
                emulated_kernel: (reach.host == Host::Emulator)
                    .then(|| kernel_image(&cache, &levels[0].kernel))
                    .transpose()?,
                levels: levels.clone(),
                published: needs.network.clone().unwrap_or_default(),
                agent: userland.agent.clone(),
                repeatable: needs.repeatable,
                clock_shift: needs.clock_shift,
                timeout: self
                    .description
                    .get(|settings| &settings.timeout)
                    .map(|limit| limit.0),
                logs: self.args.logs.as_ref().map(|logs| logs.join(folder)),
                cache: cache.root().into(),
                progress: self.progress(if apart {
                    format!("depth {depth}: ")
                } else {
                    String::new()
                }),
            })
        };
        self.stacks.iter().map(prepare).collect()
    }

    fn choose_host(&self) -> Result<Reach> {
        let choice = self.description.get(|settings| &settings.host);
        let (reach, passed_over) = host::choose(choice.unwrap_or_default());
        let reason = passed_over.map(|kvm| format!(", because {}", kvm.cause));
        self.progress(String::new()).say(format_args!(
            "host: {} ({}){}",
            reach.host,
            reach.description,
            reason.unwrap_or_default()
        ));
        for levels in &self.stacks {
            reach
                .admit(levels.len() - 1)?
                .into_iter()
                .for_each(progress::say);
        }
        if reach.host == Host::Kvm && self.description.file_levels.contains_key(&0) {
            progress::say("[level.0] is ignored: L0 is this machine, as it is");
        }
        Ok(reach)
    }

    fn progress(&self, prefix: String) -> Progress {
        Progress {
            quiet: self.args.quiet,
            prefix,
        }
    }
}

fn guests(cache: &Cache, levels: &[Level], needs: &Needs) -> Result<Vec<Guest>> {
    let switches = needs
        .variant
        .as_ref()
        .map(|variant| variant.switches(levels.len()));
    let guest = |(hypervisor, level): (usize, &Level)| {
        Ok(Guest {
            kernel: kernel_image(cache, &level.kernel)?,
            boot_args: level.boot_args.clone(),
            vcpus: level.vcpus,
            memory_mib: level.memory_mib,
            entry: level.entry,
            sve: level.sve,
            transport: level.transport,
            scratch_disk: needs.scratch_disk && hypervisor + 1 == levels.len(),
            switches: switches
                .as_ref()
                .map(|switches| switches[hypervisor].clone()),
        })
    };
    levels.iter().enumerate().map(guest).collect()
}

fn kernel_image(cache: &Cache, kernel: &Kernel) -> Result<PathBuf> {
    match *kernel {
        Kernel::Built { release, series } => nestvm_images::kernel(
            cache,
            &KernelSpec {
                release,
                series,
                ..Default::default()
            },
        ),
        Kernel::Image(ref path) => users_image(path),
    }
}

fn users_image(path: &Path) -> Result<PathBuf> {
    let open = || {
        ensure!(path.metadata()?.is_file(), "it is not a file");
        File::open(path)?;
        Ok(path.canonicalize()?)
    };
    open().with_context(|| {
        format!(
            "the kernel {} is neither 7.3, 6.18 nor a readable image",
            path.display()
        )
    })
}
