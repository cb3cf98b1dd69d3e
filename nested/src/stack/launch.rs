//! Turns a description into something that can start: a host, images and a plan.

use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use nestvm_images::Cache;
use nestvm_protocol::{Attachments, Disk, Plan, Root};

use super::images;
use super::kernels::Kernels;
use super::layout::{Level, lay_out};
use super::settings::{Description, LevelSettings, StackArgs};
use super::values::Vmm;
use crate::host::{Host, Place, Publish, Reach};
use crate::progress::{self, Progress};
use crate::variant::Variant;
use crate::workload::Equipment;

/// What a command needs of a stack, beyond what the user described.
#[derive(Default)]
pub struct Needs {
    pub equipment: Equipment,
    /// In force from boot. `None` keeps each kernel's defaults.
    pub variant: Option<Variant>,
    /// Whether an emulated run must repeat exactly. The price is a clock that leaps ahead whenever
    /// the machine is idle, and a date that is always the same.
    pub repeatable: bool,
    /// Whether an emulated machine follows the wall clock, rather than counting instructions.
    pub real_time: bool,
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
    pub real_time: bool,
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
    kernels: Kernels,
}

impl Launcher {
    pub fn new(args: &StackArgs, default_depths: &[usize]) -> Result<Self> {
        let description = Description::read(args)?;
        let depths = description.depths().unwrap_or(default_depths.to_vec());
        let deepest = depths.iter().max().copied().unwrap_or_default();
        if description.options.depth.is_none() {
            for level in description
                .file_levels
                .keys()
                .filter(|level| **level > deepest)
            {
                progress::say(format_args!(
                    "[level.{level}] is ignored: the file's depth is {deepest}"
                ));
            }
        }
        let vmms = description.get(|settings| &settings.vmm);
        let vmms = vmms.unwrap_or(vec![Vmm::default()]);
        let stacks = depths
            .iter()
            .flat_map(|depth| description.levels_by_length(*depth))
            .flat_map(|levels| vmms.iter().map(move |vmm| lay_out(levels.clone(), vmm)));
        Ok(Self {
            args: args.clone(),
            stacks: stacks.collect::<Result<_>>()?,
            description,
            kernels: Kernels::default(),
        })
    }

    /// Each stack's levels, shallowest stack first.
    pub fn stacks(&self) -> &[Vec<Level>] {
        &self.stacks
    }

    pub fn kernels(&self) -> &Kernels {
        &self.kernels
    }

    pub fn only_stack(&self) -> Result<&[Level]> {
        ensure!(
            self.stacks.len() == 1,
            "only `measure` takes a list of depths, vector lengths or VMMs; give one"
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
        let Ok([reach]) = <[_; 1]>::try_from(self.hosts()?) else {
            bail!("only `measure` takes several hosts; give one");
        };
        let launch = |levels: &Vec<Level>| {
            let label = match self.stacks.len() {
                1 => String::new(),
                _ => format!("depth {}", levels.len() - 1),
            };
            self.launch(&reach, levels, needs, &label)
        };
        self.stacks.iter().map(launch).collect()
    }

    /// Each host that the user named, once it is known to suit every stack.
    pub fn hosts(&self) -> Result<Vec<Reach>> {
        // A mistyped path should not cost a kernel build first.
        for (number, level) in self
            .stacks
            .iter()
            .flat_map(|stack| stack.iter().enumerate())
        {
            self.kernels.check(number, level)?;
            images::check(&level.vmm)?;
        }
        let places = self.description.get(|settings| &settings.host);
        let places = places.unwrap_or(vec![Place::default()]);
        places.iter().map(|place| self.admit(place)).collect()
    }

    fn admit(&self, place: &Place) -> Result<Reach> {
        let (reach, passed_over) = place.reach()?;
        let reason = passed_over.map(|kvm| format!(", because {}", kvm.cause));
        self.say(format_args!(
            "host: {} ({}){}",
            reach.host,
            reach.description,
            reason.unwrap_or_default()
        ));
        for same_depth in self.stacks.chunk_by(|a, b| a.len() == b.len()) {
            let warning = reach.admit(same_depth[0].len() - 1)?;
            warning.into_iter().for_each(progress::say);
        }
        if reach.host == Host::Kvm && self.description.file_levels.contains_key(&0) {
            progress::say("[level.0] is ignored: L0 is this machine, as it is");
        }
        Ok(reach)
    }

    /// Builds any image that one stack lacks. `label` tells it from others that run with it.
    pub fn launch(
        &self,
        reach: &Reach,
        levels: &[Level],
        needs: &Needs,
        label: &str,
    ) -> Result<Launch> {
        let attaches = !needs.disks.is_empty() || needs.network.is_some();
        ensure!(
            !attaches || reach.remote.is_none(),
            "disks and ports do not cross ssh; run nestvm on that machine"
        );
        ensure!(
            !attaches || reach.host != Host::Kvm || levels.len() > 1,
            "depth 0 is this machine, which keeps its own disks and network; use --depth 1"
        );
        let kernels = self.kernels.choose(reach, levels)?;
        let cache = Cache::open()?;
        let userland = nestvm_images::userland(&cache)?;
        let network = needs.network.as_ref().map(|_| reach.host.network());
        let attachments = Attachments {
            disks: needs.disks.clone(),
            root: needs.root,
            network: network.transpose()?,
            fixtures: images::fixtures(&cache, needs.equipment, reach.host)?,
        };
        let words = label.split(|c: char| !c.is_alphanumeric());
        let folder: Vec<_> = words.filter(|word| !word.is_empty()).collect();
        let l0 = (reach.host == Host::Emulator).then(|| self.kernels.get(&kernels[0]));
        let l0 = l0.transpose()?;
        let guest_kernels = kernels[1..].iter().map(|kernel| self.kernels.get(kernel));
        let guest_kernels = guest_kernels.collect::<Result<_>>()?;
        let (emulated_kernel, modules) = l0.map(|l0| (l0.image, l0.modules)).unzip();
        let timeout = self.description.get(|settings| &settings.timeout);
        Ok(Launch {
            reach: reach.clone(),
            plan: Plan {
                level: 0,
                initramfs: userland.initramfs,
                modules: modules.flatten(),
                guests: images::guests(&cache, &levels[1..], guest_kernels, needs)?,
                attachments,
                check: None,
            },
            emulated_kernel,
            levels: levels.to_vec(),
            published: needs.network.clone().unwrap_or_default(),
            agent: userland.agent,
            repeatable: needs.repeatable,
            real_time: needs.real_time,
            clock_shift: needs.clock_shift,
            timeout: timeout.map(|limit| limit.0),
            logs: (self.args.logs.as_ref()).map(|logs| logs.join(folder.join("-"))),
            cache: cache.root().into(),
            progress: Progress {
                quiet: self.args.quiet,
                label: label.into(),
            },
        })
    }

    /// Reports progress, unless the user asked for none.
    pub fn say(&self, message: impl Display) {
        if !self.args.quiet {
            progress::say(message);
        }
    }
}
