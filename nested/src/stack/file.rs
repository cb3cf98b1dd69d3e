//! Stack files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use nestvm_protocol::Transport;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use toml::Value;

use super::settings::{Description, LevelSettings, Settings};
use super::values::{Depth, El2, Kernel, Memory, SveVl, Timeout, Vcpus, Vmm};
use crate::host::Place;
use crate::input;

const FORMAT: u32 = 1;
const MAX_KIB: u64 = 64;

/// Spelled out, because serde cannot both flatten a struct and refuse unknown keys.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct StackFile {
    format: Option<u32>,
    #[serde(deserialize_with = "parsed_list")]
    depth: Option<Vec<Depth>>,
    #[serde(deserialize_with = "parsed_list")]
    host: Option<Vec<Place>>,
    #[serde(deserialize_with = "parsed")]
    timeout: Option<Timeout>,
    #[serde(deserialize_with = "parsed_list")]
    vmm: Option<Vec<Vmm>>,
    #[serde(deserialize_with = "parsed")]
    vcpus: Option<Vcpus>,
    #[serde(deserialize_with = "parsed")]
    memory: Option<Memory>,
    #[serde(deserialize_with = "el2")]
    el2: Option<El2>,
    #[serde(deserialize_with = "parsed_list")]
    sve_vl: Option<Vec<SveVl>>,
    #[serde(deserialize_with = "parsed")]
    kernel: Option<Kernel>,
    transport: Option<Transport>,
    boot_args: Option<String>,
    level: BTreeMap<String, LevelSettings>,
}

pub fn read(path: &Path) -> Result<Description> {
    let load = || {
        let text = input::text(path, MAX_KIB)?;
        parse(&text, path.parent().unwrap_or(path))
    };
    load().with_context(|| format!("cannot use the stack file {}", path.display()))
}

fn parse(text: &str, directory: &Path) -> Result<Description> {
    let text = &without_nulls(text);
    // A later format has keys that we lack, and the version is the better explanation.
    let format = text
        .parse::<toml::Table>()?
        .get("format")
        .and_then(Value::as_integer);
    ensure!(
        format.is_none_or(|format| format == i64::from(FORMAT)),
        "this nestvm reads `format = {FORMAT}` only; upgrade nestvm, or correct that line"
    );
    let mut file: StackFile = toml::from_str(text).map_err(with_nearest_name)?;

    let beside_file = |mut settings: LevelSettings| {
        if let Some(Kernel::Image(path)) = &mut settings.kernel {
            *path = directory.join(&*path);
        }
        settings
    };
    for path in file.vmm.iter_mut().flatten().filter_map(Vmm::path_mut) {
        *path = directory.join(&*path);
    }
    let mut file_levels = BTreeMap::new();
    for (key, settings) in file.level {
        let Depth(level) = key
            .parse()
            .map_err(|cure| anyhow!("[level.{key}]: {cure}"))?;
        let earlier = file_levels.insert(level, beside_file(settings));
        ensure!(earlier.is_none(), "level {level} is described twice");
    }
    let file = Settings {
        depth: file.depth,
        host: file.host,
        timeout: file.timeout,
        vmm: file.vmm,
        sve_lengths: file.sve_vl,
        levels: beside_file(LevelSettings {
            vcpus: file.vcpus,
            memory: file.memory,
            el2: file.el2,
            sve_vl: None,
            kernel: file.kernel,
            transport: file.transport,
            boot_args: file.boot_args,
        }),
    };
    Ok(Description {
        file,
        file_levels,
        ..Default::default()
    })
}

/// TOML has no null, but people and templates write `key = null` for a key that they leave out.
/// Such a line becomes a comment, so the others keep their numbers.
fn without_nulls(text: &str) -> String {
    let (_, errors) = toml::de::DeTable::parse_recoverable(text);
    let spans = errors.iter().filter_map(toml::de::Error::span);
    let nulls = spans.filter(|span| text.get(span.clone()) == Some("null"));
    let nulls: BTreeSet<_> = nulls.map(|span| span.start).collect();

    let (mut result, mut start) = (String::new(), 0);
    for line in text.split_inclusive('\n') {
        let value = line.split_once('=').map(|(_, value)| value.trim_start());
        if value.is_some_and(|value| nulls.contains(&(start + line.len() - value.len()))) {
            result.push('#');
        }
        result += line;
        start += line.len();
    }
    result
}

fn with_nearest_name(error: toml::de::Error) -> anyhow::Error {
    let text = error.to_string();
    match nestvm_vmm::config::nearest_valid_name(error.message()) {
        Some(valid) => anyhow!("{}; did you mean `{valid}`?", text.trim_end()),
        None => anyhow!("{}", text.trim_end()),
    }
}

/// Reads a value, quoted or not, as the command line would.
pub fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err = String>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    parse_value(&Value::deserialize(deserializer)?)
        .map(Some)
        .map_err(D::Error::custom)
}

/// Also takes `true` and `false`, as the VMM's configuration does.
pub fn el2<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<El2>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::Boolean(is_on) => Ok(is_on.then_some(El2::Vhe)),
        kind => El2::deserialize(kind)
            .map(Some)
            .map_err(|_| D::Error::custom(r#"write "vhe" or "e2h0""#)),
    }
}

fn parsed_list<'de, D: Deserializer<'de>, T: FromStr<Err = String>>(
    deserializer: D,
) -> Result<Option<Vec<T>>, D::Error> {
    let list = match Value::deserialize(deserializer)? {
        Value::Array(values) if values.is_empty() => Err("the list is empty".into()),
        Value::Array(values) => values.iter().map(parse_value).collect(),
        Value::String(text) => text.split(',').map(str::parse).collect(),
        value => parse_value(&value).map(|one| vec![one]),
    };
    list.map(Some).map_err(D::Error::custom)
}

fn parse_value<T: FromStr<Err = String>>(value: &Value) -> Result<T, String> {
    match value {
        Value::String(text) => text.parse(),
        other => other.to_string().parse(),
    }
}

#[cfg(test)]
mod tests {
    use nestvm_protocol::SveLength;

    use super::*;

    const SAMPLE: &str = include_str!("../../../tests/samples/stack-format-1.toml");

    fn levels(text: &str) -> Vec<LevelSettings> {
        let description = parse(text, Path::new("/my stacks")).unwrap();
        description.levels(description.depths().unwrap()[0])
    }

    #[test]
    fn format_1_is_read() {
        let [l0, l1, l2] = levels(SAMPLE).try_into().unwrap();
        assert_eq!(l0.kernel, Some("7.3-stock".parse().unwrap()));
        assert_eq!(l1.kernel, Some(Kernel::default()));
        assert_eq!(
            l2.kernel,
            Some(Kernel::Image("/my stacks/noyau é/Image".into()))
        );
        assert_eq!(
            (l1.memory, l2.memory),
            (Some(Memory(2048)), Some(Memory(256)))
        );
        assert_eq!((l1.vcpus, l2.vcpus), (None, Some(Vcpus(2))));
        assert_eq!(l1.sve_vl, Some(SveVl(SveLength::Bits(512))));
        assert_eq!(l2.sve_vl, Some(SveVl(SveLength::Off)));
        assert_eq!(
            (l1.el2, l2.transport),
            (Some(El2::E2h0), Some(Transport::Mmio))
        );
    }

    #[test]
    fn an_editors_habits_change_nothing() {
        let saved = format!(
            "\u{feff}{}",
            SAMPLE.replace('\n', "\r\n").replace("\"7.3\"", "7.3")
        );
        assert_eq!(levels(&saved), levels(SAMPLE));
    }

    #[test]
    fn null_leaves_a_key_out() {
        let text = "\u{feff}kernel = null\r\ndepth = 1\nvcpus=null # later\n\
                    boot_args = '''\na = null'''\n[level.1]\nmemory = null";
        assert_eq!(
            levels(text),
            levels("depth = 1\nboot_args = 'a = null'\n[level.1]")
        );
    }

    #[test]
    fn el2_may_be_a_switch() {
        let with = |line| levels(&format!("[level.1]\n{line}"));
        assert_eq!(with("el2 = true"), with("el2 = 'vhe'"));
        assert_eq!(with("el2 = false"), with(""));
    }

    #[test]
    fn options_win_over_the_file() {
        let mut description = parse(SAMPLE, Path::new("")).unwrap();
        description.options.levels.memory = Some(Memory(128));
        description.options.levels.kernel = Some(Kernel::default());
        let levels = description.levels(2);
        assert!(
            levels
                .iter()
                .all(|level| level.kernel == Some(Kernel::default()))
        );
        assert_eq!(
            (levels[1].memory, levels[2].memory),
            (Some(Memory(2048)), Some(Memory(128)))
        );
    }

    #[test]
    fn mistakes_are_located_and_cured() {
        for (text, expected) in [
            (
                "depth = 1\nsve-vl = 128",
                ["line 2", "did you mean `sve_vl`?"],
            ),
            ("[level.1]\n\nvcpu = 2", ["line 3", "did you mean `vcpus`?"]),
            ("memory = \"lots\"", ["line 1", "512M or 2G"]),
            ("vcpus = null\nmemroy = 512", ["line 2", "`memory`?"]),
            ("\nel2 = 2", ["line 2", "e2h0"]),
            ("depth = []", ["line 1", "empty"]),
            ("[level.99]", ["[level.99]", "0 to 8"]),
            ("format = 2\nnew_key = 1", ["format = 1", "upgrade"]),
        ] {
            let message = format!("{:#}", parse(text, Path::new("")).unwrap_err());
            assert!(
                expected.iter().all(|part| message.contains(part)),
                "{message}"
            );
        }
    }
}
