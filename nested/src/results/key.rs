//! The key of a run: everything that can move its figures, each declared once.
//!
//! An entry of `key!` becomes a field of `runs[]`, a column of the CSV, and words in tables and
//! plots. It decides what shares a boot or a shard, what `--resume` keeps and what the gate pairs.

use std::collections::BTreeMap;

use nestvm_protocol::values::name;
use nestvm_protocol::{Length, SveLength};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::dimension::Place::{self, Column, Stack, TieBreak, Title};
use super::dimension::{Coordinate, Dimension};
use super::environment::Environment;
use crate::host::Host;
use crate::options::Kernel;
use crate::plan::{Case, Level};

/// An entry has a field, how reports treat it, its value for a [`Setup`], and perhaps the value that
/// files without the field imply. A field that is not `planned` is filled in by the meter.
macro_rules! key {
    ($(
        $(#[$attribute:meta])*
        $field:ident: $type:ty = $dimension:expr
        $(, planned: $planned:expr)? $(, implied: $implied:expr)?;
    )*) => {
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        pub struct Key {
            $($(#[$attribute])* pub $field: $type,)*
            /// One map per level, from L0 to the deepest. Older files have none, and a map lacks
            /// the options that came after it was written.
            #[serde(default, skip_serializing_if = "Vec::is_empty")]
            pub settings: Vec<BTreeMap<String, String>>,
        }

        impl Key {
            pub fn planned(setup: &Setup) -> Self {
                let mut key = Self { settings: setup.settings(), ..Self::default() };
                $($({
                    const PLANNED: fn(&Setup) -> $type = $planned;
                    key.$field = PLANNED(setup);
                })?)*
                key
            }

            /// Fills in the fields that an older file lacks.
            pub fn imply(&mut self, environment: &Environment) {
                $($({
                    const IMPLIED: fn(&Key, &Environment) -> $type = $implied;
                    if self.$field == <$type>::default() {
                        self.$field = IMPLIED(self, environment);
                    }
                })?)*
            }

            /// Everything but the levels' settings, in the order of declaration.
            pub fn coordinates(&self) -> Vec<Coordinate> {
                vec![$(Coordinate::new(stringify!($field), $dimension, &json!(self.$field)),)*]
            }
        }
    };
}

// New entries go last, so that the columns of the CSV keep their places.
key! {
    workload: String = Dimension::new(Title, ""),
        planned: |setup| setup.case.workload.name.into();

    depth: usize = Dimension::new(Column, "depth {}"),
        planned: |setup| setup.levels.len() - 1;

    variant: String = Dimension::new(Column, "{}"),
        planned: |setup| setup.case.variant.to_string();

    vmm: String = Dimension::new(Stack, "{}"),
        planned: |setup| setup.deepest().vmm.kind.to_string();

    /// The length that the deepest level found.
    sve_vl: Option<u16> = Dimension::new(Stack, "SVE {}").if_absent("no SVE"),
        planned: |setup| match setup.deepest().config.sve_vl {
            SveLength::Bits(bits) => Some(bits),
            _ => None,
        };

    /// The file names of the user's patches, if the kernel has them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    patch: Option<String> = Dimension::new(Stack, "with {}")
            .if_absent("unpatched")
            .briefly(|names| if names.is_empty() { "" } else { "patched" }.into()),
        planned: |setup| setup.patch_names();

    /// The release of the deepest level's.
    #[serde(default)]
    kernel: String = Dimension::new(Stack, "Linux {}").may_change(),
        implied: |_, environment| environment.kernel.clone();

    transport: String = Dimension::new(Stack, "virtio-{}"),
        planned: |setup| name(&setup.deepest().config.transport);

    #[serde(default)]
    vcpus: u8 = Dimension::new(Stack, "{} vCPU")
            .briefly(|count| if count == "1" { String::new() } else { format!("{count} vCPUs") }),
        planned: |setup| setup.deepest().config.vcpus.0;

    fp: String = Dimension::new(Title, "--fp {}"),
        planned: |setup| name(&setup.case.fp);

    #[serde(default, skip_serializing_if = "Option::is_none")]
    block_size: Option<u32> = Dimension::new(Title, "--block-size {}"),
        planned: |setup| setup.case.blocks.map(|blocks| blocks.bytes),
        implied: |key, _| (key.workload == "blk-read").then_some(4096);

    #[serde(default, skip_serializing_if = "Option::is_none")]
    queue_depth: Option<u32> = Dimension::new(Title, "--queue-depth {}"),
        planned: |setup| setup.case.blocks.map(|blocks| blocks.queue_depth),
        implied: |key, _| (key.workload == "blk-read").then_some(1);

    #[serde(default, skip_serializing_if = "Option::is_none")]
    command: Option<String> = Dimension::new(Title, "-- {}"),
        planned: |setup| setup.command_line();

    #[serde(default, skip_serializing_if = "Option::is_none")]
    vmm_version: Option<String> = Dimension::new(TieBreak, "{}").may_change();

    #[serde(default, skip_serializing_if = "Option::is_none")]
    vmm_binary: Option<String> = Dimension::new(TieBreak, "{}").may_change(),
        planned: |setup| Some(setup.deepest().vmm.path.as_ref()?.display().to_string());

    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    packages: Vec<String> = Dimension::new(TieBreak, "{}").may_change(),
        planned: |setup| setup.case.packages.clone();

    /// Over several rounds, the mean.
    ops: u64 = Dimension::new(TieBreak, "--ops {}").may_change(),
        planned: |setup| match setup.case.length {
            Length::Ops(ops) => ops,
            Length::Time(_) => 0,
        };

    /// The ssh destination that ran it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    machine: Option<String> = Dimension::new(Column, "on {}").may_change();

    /// QEMU's model. A real host has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    cpu: Option<String> = Dimension::new(Stack, "--cpu {}"),
        planned: |setup| (setup.host == Host::Emulator).then(|| setup.deepest().cpu.to_string()),
        implied: |_, environment| environment.is_emulated().then(|| "max".into());

    /// Where the workloads' own disks and peer are.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    reach: String = Dimension::new(Title, "--reach {}")
            .briefly(|reach| if reach == "above" { String::new() } else { format!("--reach {reach}") }),
        planned: |setup| setup.case.ends.end.to_string(),
        implied: |_, _| "above".into();

    /// `relay` if any level has relayed.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    io: String = Dimension::new(Stack, "--io {}"),
        planned: |setup| setup.deepest().io.to_string(),
        implied: |_, _| "relay".into();

    #[serde(default, skip_serializing_if = "Option::is_none")]
    fell_back_at: Option<usize> = Dimension::new(Stack, "from L{} down, for want of direct");

    #[serde(default, skip_serializing_if = "Option::is_none")]
    disk_delay_us: Option<u32> = Dimension::new(Title, "--disk-delay {}us"),
        planned: |setup| setup.case.ends.disk_delay_us;

    #[serde(default, skip_serializing_if = "Option::is_none")]
    attached: Option<String> = Dimension::new(Title, "{}"),
        planned: |setup| setup.case.ends.attached.clone();

    /// Present if the window was sized by time. `ops` is then an outcome, and tells no runs apart.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    stretch: Option<u32> = Dimension::new(TieBreak, "--stretch {}").may_change(),
        planned: |setup| match setup.case.length {
            Length::Ops(_) => None,
            Length::Time(span) => Some(span.stretch),
        };

    /// The digest of an application's definition.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    application: Option<String> = Dimension::new(TieBreak, "definition {}"),
        planned: |setup| Some(setup.case.workload.application?.digest.clone());

    /// What an application says that one operation is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    operation: Option<String> = Dimension::new(TieBreak, "{}").may_change(),
        planned: |setup| setup.case.workload.application.map(|it| it.operation.clone()).filter(|it| !it.is_empty());

    #[serde(default, skip_serializing_if = "String::is_empty")]
    pages: String = Dimension::new(Stack, "{} pages")
            .briefly(|size| if size == "huge" { String::new() } else { format!("{size} pages") }),
        planned: |setup| setup.deepest().config.pages.to_string(),
        implied: |_, _| "huge".into();

    /// Of the last hypervisor, if there are several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    guests: Option<u8> = Dimension::new(Stack, "{} guests")
            .if_absent("1 guest")
            .briefly(|count| if count.is_empty() { String::new() } else { format!("{count} guests") }),
        planned: |setup| Some(setup.case.guests).filter(|count| *count > 1);
}

/// What is known of a run before its stack boots.
pub struct Setup<'a> {
    pub host: Host,
    /// L0 first.
    pub levels: &'a [Level],
    pub case: &'a Case,
}

impl Setup<'_> {
    fn deepest(&self) -> &Level {
        &self.levels[self.levels.len() - 1]
    }

    fn settings(&self) -> Vec<BTreeMap<String, String>> {
        let mut settings: Vec<_> = self.levels.iter().map(Level::recorded).collect();
        if self.host == Host::Kvm {
            // A real machine is as it is, whatever the user wrote.
            settings[0].clear();
        }
        settings
    }

    fn command_line(&self) -> Option<String> {
        let words = self.case.command.iter().map(|word| word.to_string_lossy());
        (!self.case.command.is_empty()).then(|| shell_words::join(words))
    }

    fn patch_names(&self) -> Option<String> {
        let patches = self.levels.iter().find_map(|level| match &level.kernel {
            Kernel::Built { spec, .. } if !spec.patches.is_empty() => Some(&spec.patches),
            _ => None,
        });
        let names = patches?.iter().filter_map(|path| path.file_name());
        Some(Vec::from_iter(names.map(|name| name.to_string_lossy())).join(" + "))
    }
}

/// Something in which two keys differ.
pub struct Mismatch {
    /// The field, or the level and its setting.
    pub subject: String,
    pub values: [String; 2],
    /// Whether it keeps the gate from pairing them.
    pub prevents_pairing: bool,
}

impl Key {
    /// As [`Self::coordinates`], but `ops` is empty unless the user chose it.
    pub fn chosen_coordinates(&self) -> Vec<Coordinate> {
        let mut all = self.coordinates();
        let outcomes = (all.iter_mut()).filter(|at| at.name == "ops" && self.stretch.is_some());
        outcomes.for_each(|at| at.value.clear());
        all
    }

    pub fn coordinates_at(&self, place: Place) -> impl Iterator<Item = Coordinate> + use<> {
        let all = self.coordinates().into_iter();
        all.filter(move |coordinate| coordinate.dimension.place == place)
    }

    /// Equal for the runs of one table.
    pub fn table(&self) -> Vec<String> {
        self.coordinates_at(Title).map(|at| at.value).collect()
    }

    /// Equal for the rows that a table compares with each other.
    pub fn comparison(&self) -> (Vec<String>, usize) {
        (self.table(), self.depth)
    }

    /// One entry, which may be empty, for each dimension that is fixed at boot.
    pub fn stack_words(&self) -> Vec<String> {
        let fixed = self.coordinates_at(Stack);
        fixed.map(|at| at.brief_words()).collect()
    }

    /// Equal for runs that the gate pairs, provided that their levels' settings agree.
    pub fn pairing(&self) -> Vec<String> {
        let all = self.coordinates().into_iter();
        let fixed = all.filter(|at| at.dimension.must_match);
        fixed.map(|at| at.value).collect()
    }

    /// `None` if the file does not say.
    pub fn setting(&self, level: usize, name: &str) -> Option<&str> {
        Some(self.settings.get(level)?.get(name)?)
    }

    /// A setting that only one of the two has recorded is taken to agree.
    pub fn mismatches(&self, other: &Self) -> Vec<Mismatch> {
        let (own, others) = (self.chosen_coordinates(), other.chosen_coordinates());
        let mut found = Vec::new();
        for (level, settings) in self.settings.iter().enumerate().rev() {
            for (name, value) in settings {
                let Some(other) = other.setting(level, name).filter(|other| other != value) else {
                    continue;
                };
                // Every level's kernel may change, as the deepest one's may.
                let namesake = own.iter().find(|at| at.name == name);
                // A hypervisor is sized for its kernel and for the other workloads of its boot.
                let follows = name == "memory" && level < self.depth;
                found.push(Mismatch {
                    subject: format!("L{level} {name}"),
                    values: [value.clone(), other.into()],
                    prevents_pairing: !follows && namesake.is_none_or(|at| at.dimension.must_match),
                });
            }
        }
        let differing = own.into_iter().zip(others);
        let differing = differing.filter(|(own, other)| own.value != other.value);
        let fields = differing.map(|(own, other)| Mismatch {
            subject: own.name.into(),
            prevents_pairing: own.dimension.must_match,
            values: [own.value, other.value],
        });
        fields.chain(found).collect()
    }
}

#[cfg(test)]
pub mod tests {
    use clap::Parser;

    use super::*;
    use crate::options::StackArgs;
    use crate::plan::workloads::Workload;
    use crate::results::file::tests::WITH_SETTINGS;
    use crate::stack::Launcher;

    #[derive(Parser)]
    struct Options {
        #[command(flatten)]
        stack: StackArgs,
    }

    /// Of `mmio` on the stack that `options` describe, which is two deep unless they say otherwise.
    pub fn key(options: &str) -> Key {
        key_on(Host::Emulator, options)
    }

    fn key_on(host: Host, options: &str) -> Key {
        let options =
            Options::parse_from(["measure"].into_iter().chain(options.split_whitespace()));
        let launcher = Launcher::new(&options.stack, &[2]).unwrap();
        let case = &Case {
            length: Length::Ops(100),
            ..Case::new(Workload::named("mmio").unwrap())
        };
        let levels = &launcher.stacks()[0].levels;
        Key::planned(&Setup { host, levels, case })
    }

    fn obstacles(one: &Key, other: &Key) -> Vec<String> {
        let all = one.mismatches(other).into_iter();
        let obstacles = all.filter(|mismatch| mismatch.prevents_pairing);
        obstacles.map(|mismatch| mismatch.subject).collect()
    }

    #[test]
    fn every_setting_but_the_kernel_prevents_pairing() {
        for (options, subject) in [
            ("--memory 1G", "L2 memory"),
            ("--boot-args ro", "L0 boot_args"),
            ("--vcpus 2", "L1 vcpus"),
            ("--el2", "L2 el2"),
            ("--io direct", "io"),
            ("--pages small", "pages"),
            ("--cpu neoverse-v1", "cpu"),
            ("--sve-vl off", "L1 sve_vl"),
            ("--transport mmio", "L1 transport"),
        ] {
            for [one, other] in [["", options], [options, ""]] {
                let found = obstacles(&key(one), &key(other));
                assert!(found.contains(&subject.into()), "{options}: {found:?}");
            }
        }
        for [one, other] in [
            ["", "--kernel 6.18"],
            ["", "--kernel my/Image"],
            ["--vmm firecracker=a", "--vmm firecracker=b"],
        ] {
            assert_eq!(obstacles(&key(one), &key(other)), [""; 0]);
        }
        assert_eq!(obstacles(&key(""), &key("--memory 1G")), ["L2 memory"]);
    }

    /// A new spelling, or a new default, would keep every stored baseline from pairing.
    #[test]
    fn the_default_stack_is_recorded_as_in_stored_files() {
        let stored: serde_json::Value = serde_json::from_str(WITH_SETTINGS).unwrap();
        let stored: Key = serde_json::from_value(stored["runs"][0].clone()).unwrap();
        let key = key("");
        for (level, settings) in stored.settings.iter().enumerate() {
            for (name, value) in settings {
                assert_eq!(key.setting(level, name), Some(&**value), "L{level} {name}");
            }
        }
        assert_eq!(stored.settings.len(), 3);
    }

    #[test]
    fn what_a_file_did_not_record_agrees_with_anything() {
        let mut older = key("--boot-args ro");
        for settings in &mut older.settings {
            settings.remove("boot_args");
        }
        assert_eq!(obstacles(&older, &key("")), [""; 0]);
        assert_eq!(obstacles(&key(""), &older), [""; 0]);
    }

    #[test]
    fn neither_a_directory_nor_a_real_hosts_settings_are_recorded() {
        assert_eq!(key("--kernel /a/Image"), key("--kernel /b/Image"));
        let on_kvm = key_on(Host::Kvm, "--memory 1G");
        assert!(on_kvm.settings[0].is_empty());
        assert_eq!(on_kvm.setting(2, "memory"), Some("1024M"));
    }
}
