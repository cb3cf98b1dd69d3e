//! The words after `up`, as options that can be compared, recorded and laid over earlier ones.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::{Result, anyhow};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args as _};

use super::name::Name;
use crate::options::{Kconfig, Kernel, Vmm, command_env};
use crate::stack::start;
use crate::term::arguments;

/// The options that are for one start alone.
const FOR_ONE_START: [&str; 3] = ["quiet", "reset", "timeout"];

#[derive(clap::Args)]
pub struct Args {
    /// What to call it
    pub name: Name,
    /// Forget the options of earlier starts. Changes to its image are kept
    #[arg(long)]
    pub reset: bool,
    #[command(flatten)]
    pub start: start::Args,
}

/// However they were spelt and ordered, equal options are equal here.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Words(Vec<Given>);

#[derive(Clone, Debug, PartialEq)]
struct Given {
    option: Arg,
    value: String,
}

fn parser() -> clap::Command {
    let mut parser = Args::augment_args(clap::Command::new("nestvm up")).no_binary_name(true);
    parser.build();
    parser
}

impl Given {
    fn is_any_of(&self, ids: &[&str]) -> bool {
        ids.contains(&self.option.get_id().as_str())
    }

    fn words(&self) -> Vec<String> {
        let value = self.value.clone();
        match self.option.get_long().map(|long| format!("--{long}")) {
            None => vec![value],
            Some(flag) if !self.option.get_action().takes_values() => vec![flag],
            Some(long) if value.starts_with('-') => vec![format!("{long}={value}")],
            Some(long) => vec![long, value],
        }
    }

    /// Where the value starts to name a file of this machine, if it does so.
    fn start_of_path(&self, directory: &Path) -> Option<usize> {
        let value = &self.value;
        let is_path = match self.option.get_id().as_str() {
            "copy" | "disk" | "kernel_source" | "logs" | "patch" | "rootfs" | "share" | "stack" => {
                true
            }
            "image" => {
                let names = [value, value.split(':').next()?];
                value != "debian" && names.iter().any(|name| directory.join(name).exists())
            }
            "kconfig" => matches!(value.parse(), Ok(Kconfig::File(_))),
            "kernel" => matches!(value.parse(), Ok(Kernel::Image(_))),
            "vmm" if value.parse::<Vmm>().ok()?.path?.is_relative() => {
                return Some(value.find('=')? + 1);
            }
            _ => false,
        };
        is_path.then_some(0)
    }
}

impl Words {
    pub fn read(words: &[impl Into<OsString> + Clone]) -> Result<Self> {
        let (mut all, mut parser) = (Vec::new(), parser());
        let matches = parser.try_get_matches_from_mut(words.iter().cloned())?;
        for option in parser.get_arguments() {
            let id = option.get_id().as_str();
            if !matches.ids().any(|known| known == id)
                || matches.value_source(id) != Some(ValueSource::CommandLine)
            {
                continue;
            }
            for values in matches.get_raw_occurrences(id).into_iter().flatten() {
                let value = Vec::from_iter(values).join(OsStr::new(","));
                let value = value.into_string().map_err(|value| {
                    anyhow!(
                        "{} is not UTF-8, and cannot be recorded; rename it",
                        value.display()
                    )
                })?;
                let option = option.clone();
                all.push(Given { option, value });
            }
        }
        Ok(Self(all))
    }

    pub fn to_vec(&self) -> Vec<String> {
        self.0.iter().flat_map(Given::words).collect()
    }

    pub fn parse(&self) -> Result<ArgMatches, clap::Error> {
        parser().try_get_matches_from(self.to_vec())
    }

    /// The options, as a message may show them. `None` if there are none.
    pub fn quoted(&self) -> Option<String> {
        let matches = self.parse().ok()?;
        let words = self.without(&["name"]).to_vec();
        (!words.is_empty()).then(|| arguments::quoted(&words, &command_env::with_values(&matches)))
    }

    pub fn value(&self, id: &str) -> Option<&str> {
        let given = self.0.iter().find(|it| it.is_any_of(&[id]));
        given.map(|it| &*it.value)
    }

    pub fn without(&self, ids: &[&str]) -> Self {
        let others = self.0.iter().filter(|it| !it.is_any_of(ids));
        Self(others.cloned().collect())
    }

    /// Those that describe the stack.
    pub fn lasting(&self) -> Self {
        self.without(&FOR_ONE_START)
    }

    /// What they meant in `directory`, for use in any other.
    pub fn anchored_at(mut self, directory: &Path) -> Self {
        for given in &mut self.0 {
            let start = given.start_of_path(directory);
            if let Some(start) = start.filter(|start| !given.value[*start..].starts_with('/')) {
                (given.value).insert_str(start, &directory.join("").to_string_lossy());
            }
        }
        self
    }

    /// The name, and the options that `newer` neither gives again nor rules out.
    pub fn left_by(mut self, newer: &Self) -> Self {
        let parser = parser();
        let excludes = |a: &Arg, b: &Arg| parser.get_arg_conflicts_with(a).contains(&b);
        let replaces = |a: &Arg, b: &Arg| a == b || excludes(a, b) || excludes(b, a);
        self.0.retain(|old| {
            old.option.is_positional()
                || !newer.0.iter().any(|new| replaces(&new.option, &old.option))
        });
        self
    }

    /// Adds options that these lack.
    pub fn and(mut self, others: &Self) -> Self {
        self.0.extend(others.without(&["name"]).0);
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(words: &str) -> Words {
        Words::read(&shell_words::split(words).unwrap()).unwrap()
    }

    #[test]
    fn quiet_and_the_timeout_are_for_one_start_however_they_are_written() {
        for words in [
            "-qe A=b dev --timeout 5",
            "dev --env=A=b --reset --quiet --timeout=5",
        ] {
            assert_eq!(read(words).lasting().to_vec(), ["dev", "--env", "A=b"]);
        }
    }

    #[test]
    fn recorded_words_mean_what_the_given_ones_did() {
        let given = "--el2 --net dev --depth=2,3 --boot-args=-q --disk 'a b,ro' --disk c -w /src";
        let recorded = read(given).to_vec();
        let expected = "dev --disk 'a b,ro' --disk c --net --workdir /src --depth 2,3 --el2 vhe --boot-args=-q";
        assert_eq!(recorded, shell_words::split(expected).unwrap());
        assert_eq!(Words::read(&recorded).unwrap(), read(given));
    }

    #[test]
    fn an_option_replaces_only_itself_and_what_it_rules_out() {
        let earlier = read("dev --init --memory 1G --share a:/a --share b:/b --rootfs r -e A=b");
        let newer = read("dev --memory 4G --share c:/c --image debian");
        let left = earlier.left_by(&newer);
        assert_eq!(left.quoted().unwrap(), "--env 'A=x' --init");
        assert_eq!(
            Words::read(&newer.and(&left).to_vec()).unwrap(),
            read("dev --init --memory 4G --share c:/c --image debian -e A=b")
        );
    }

    #[test]
    fn every_path_keeps_its_meaning_in_another_directory() {
        let here = Path::new(env!("CARGO_MANIFEST_DIR"));
        let paths = "dev --copy @a:b --patch @a --share @.:/a,ro --share /a:/b --disk @a,ro --stack @a \
             --logs @a --kernel-source @a --kconfig @a --kconfig perf --workdir a";
        for others in [
            "--rootfs @a --kernel @Image --vmm firecracker=@a",
            "--image @src:tag --kernel 6.18-stock --vmm qemu",
            "--image alpine:3 --kernel debian --vmm firecracker=~/a",
        ] {
            let words = format!("{paths} {others}");
            let prefix = shell_words::quote(&format!("{}/", here.display())).into_owned();
            assert_eq!(
                read(&words.replace('@', "")).anchored_at(here),
                read(&words.replace('@', &prefix))
            );
        }
        // An option that gains a path must be added above.
        for option in parser().get_arguments() {
            let mut forms = option.get_value_names().into_iter().flatten();
            let marks = ["FILE", "DIR", "IMAGE", "HOST:"];
            if forms.any(|form| marks.iter().any(|mark| form.contains(mark))) {
                let long = format!("--{} ", option.get_long().unwrap());
                assert!(format!("{paths} --rootfs --image --kernel ").contains(&long));
            }
        }
    }
}
