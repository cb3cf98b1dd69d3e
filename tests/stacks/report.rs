//! `nestvm report`

mod depths;

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Invocation, assert_mentions, nestvm};

const SAMPLE: &str = include_str!("../samples/result-format-1.json");
const WITH_ROUNDS: &str = include_str!("../samples/result-format-1-rounds.json");
/// The same two runs as [`SAMPLE`], from a later build.
const WITH_SETTINGS: &str = include_str!("../samples/result-format-1-settings.json");

/// A directory with a sample as `old.json`, and a changed copy as `new.json`.
struct Files(TempDir);

impl Files {
    fn with(change: impl FnOnce(&mut Value)) -> Self {
        Self::of(SAMPLE, change)
    }

    fn of(sample: &str, change: impl FnOnce(&mut Value)) -> Self {
        let files = Self(tempfile::tempdir().unwrap());
        let mut changed = serde_json::from_str(sample).unwrap();
        change(&mut changed);
        let as_windows_saves_it = format!("\u{feff}{}", sample.replace('\n', "\r\n"));
        fs::write(files.0.path().join("old.json"), as_windows_saves_it).unwrap();
        fs::write(files.0.path().join("new.json"), changed.to_string()).unwrap();
        files
    }

    fn report(&self, words: &str) -> Command {
        let mut command = nestvm(&format!("report {words}"));
        command.current_dir(&self.0);
        command
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }
}

fn scale(figure: &mut Value, factor: f64) {
    *figure = json!(figure.as_f64().unwrap() * factor);
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> Vec<&'a str> {
    let pieces = text.split(start).skip(1);
    pieces.map(|rest| rest.split(end).next().unwrap()).collect()
}

#[test]
fn files_of_one_host_share_a_table_that_says_how_they_differ() {
    let files = Files::with(|new| {
        new["runs"][0]["kernel"] = json!("6.18.15");
        scale(&mut new["runs"][0]["ns_per_op"], 1.5);
    });
    let text = files.report("old.json new.json").text();
    assert_eq!(text.matches("Host:").count(), 1);
    assert_mentions(&text, &["off, Linux 7.3.8", "off, Linux 6.18.15", "+50.0%"]);
}

#[test]
fn the_two_clocks_never_meet() {
    let files = Files::with(|new| new["environment"]["clock"] = json!("wall"));
    assert_eq!(
        files
            .report("old.json new.json")
            .text()
            .matches("Host:")
            .count(),
        2
    );
    let error = files
        .report("new.json --baseline old.json --fail-over 5")
        .error(125);
    assert_mentions(&error, &["cannot be compared"]);
}

#[test]
fn the_gate_fails_on_time_or_traps_past_its_limit() {
    for figure in ["/runs/1/ns_per_op", "/runs/1/levels/0/traps_per_op"] {
        let files = Files::with(|new| scale(new.pointer_mut(figure).unwrap(), 1.04));
        let gate =
            |limit| files.report(&format!("new.json --baseline old.json --fail-over {limit}"));
        assert_mentions(&gate("5%").text(), &["0 of 2 runs"]);
        let text = String::from_utf8(gate("3").expect_status(1).stdout).unwrap();
        assert_mentions(&text, &["+4.0%", "REGRESSED", "1 of 2 runs"]);
    }
    let files = Files::with(|new| (0..2).for_each(|run| new["runs"][run]["fp"] = json!("sve")));
    let error = files
        .report("new.json --baseline old.json --fail-over 5")
        .error(125);
    assert_mentions(
        &error,
        &["no run has a counterpart", "fp was fpsimd and is sve"],
    );
}

const GATE: &str = "new.json --baseline old.json --fail-over 5";

fn with_setting(level: usize, name: &str, value: &str) -> Files {
    Files::of(WITH_SETTINGS, |new| {
        for run in new["runs"].as_array_mut().unwrap() {
            run["settings"][level][name] = json!(value);
        }
    })
}

#[test]
fn runs_with_other_settings_are_neither_paired_nor_shown_alike() {
    for (level, name, value, refusal, label) in [
        (
            2,
            "memory",
            "1024M",
            "was 512M and is 1024M",
            "off, memory 1024M",
        ),
        (
            2,
            "boot_args",
            "ro nokaslr",
            "was unset and is 'ro nokaslr'",
            "off, boot_args 'ro nokaslr'",
        ),
        (1, "el2", "e2h0", "was vhe and is e2h0", "off, L1 el2 e2h0"),
        (0, "vcpus", "2", "was 1 and is 2", "off, L0 vcpus 2"),
    ] {
        let files = with_setting(level, name, value);
        let refusal = format!("mmio at depth 2: L{level} {name} {refusal}");
        assert_mentions(&files.report(GATE).error(125), &[&refusal]);
        assert_mentions(&files.report("old.json new.json").text(), &[label]);
    }
    let files = Files::of(WITH_SETTINGS, |new| {
        new["runs"][0]["settings"][2]["memory"] = json!("256M");
    });
    assert_mentions(
        &files.report(GATE).text(),
        &["0 of 1 runs", "L2 memory was 512M and is 256M"],
    );
}

#[test]
fn another_kernel_pairs_and_so_does_a_file_without_settings() {
    assert_mentions(
        &with_setting(0, "kernel", "Image").report(GATE).text(),
        &["0 of 2 runs", "L0 kernel was 7.3 and is Image"],
    );
    for (old, new) in [(SAMPLE, WITH_SETTINGS), (WITH_SETTINGS, SAMPLE)] {
        let files = Files::of(old, |file| *file = serde_json::from_str(new).unwrap());
        assert_mentions(&files.report(GATE).text(), &["0 of 2 runs"]);
        assert_mentions(
            &files.report("old.json new.json").text(),
            &["off, from old.json", "off, from new.json"],
        );
    }
}

#[test]
fn two_rounds_give_no_interval_and_no_negative_time() {
    let files = Files::of(WITH_ROUNDS, |_| ());
    let text = files.report("old.json --html page.html").text();
    for report in [text, files.read("page.html")] {
        assert_mentions(
            &report,
            &[
                "+6.5%: too few rounds to tell",
                "two rounds are too few",
                "--repeat 5",
            ],
        );
        assert!(!report.contains("-31687") && !report.contains("35602"));
    }
}

#[test]
fn every_report_says_where_the_io_ends_and_on_which_processor() {
    for (host, workload, expected) in [
        (
            "emulator",
            "blk-read",
            [
                "in the last hypervisor's memory",
                "QEMU model that --cpu names",
            ],
        ),
        (
            "emulator",
            "net-rr",
            ["network crosses one level", "not hardware time"],
        ),
        (
            "kvm",
            "blk-write",
            ["the host's temporary directory", "the host's own"],
        ),
        ("kvm", "vsock", ["vsock crosses one level", "wall-clock"]),
    ] {
        let files = Files::of(WITH_ROUNDS, |new| {
            new["environment"]["host"] = json!(host);
            (0..2).for_each(|run| new["runs"][run]["workload"] = json!(workload));
        });
        let text = files.report("new.json --html html --svg svg").text();
        for report in [text, files.read("html"), files.read("svg")] {
            assert_mentions(&report.replace("&apos;", "'"), &expected);
        }
    }
}

#[test]
fn the_page_explains_every_column_and_folds_the_raw_configuration_away() {
    let files = Files::of(WITH_ROUNDS, |_| ());
    files.report("old.json --html page.html").expect_status(0);
    let page = files.read("page.html");
    let (terms, columns) = (
        between(&page, "<dt>", "</dt>").join("\n"),
        between(&page, "<th>", "</th>"),
    );
    assert!(columns.contains(&"amplification"));
    for column in columns {
        assert!(
            terms.contains(column) || column.starts_with('Δ'),
            "{column}"
        );
    }
    let folded = between(&page, "<details><summary>The arguments", "</details>");
    assert_eq!(folded.concat().matches("boot-source").count(), 2);
    assert_eq!(page.matches("boot-source").count(), 2);
}

#[test]
fn a_variant_keeps_its_colour_from_one_workload_to_the_next() {
    let files = Files::with(|new| {
        new["runs"] = json!([new["runs"][1]]);
        new["runs"][0]["workload"] = json!("syscall");
    });
    files
        .report("old.json new.json --html html")
        .expect_status(0);
    let page = files.read("html");
    let before_names = page
        .match_indices("</i>fp</span>")
        .map(|(end, _)| &page[..end]);
    let swatches = before_names.map(|text| text.rsplit("<i ").next().unwrap());
    let [first, second] = Vec::from_iter(swatches).try_into().unwrap();
    assert_eq!(first, second);
}

#[test]
fn the_csv_keeps_its_columns_and_boot_arguments_stay_text() {
    let files = with_setting(2, "boot_args", "=cmd|<script>,\"a\"\n");
    files
        .report("old.json new.json --csv csv --html html --svg svg")
        .expect_status(0);
    for picture in [files.read("html"), files.read("svg")] {
        assert!(picture.contains("=cmd|&lt;script&gt;") && !picture.contains("<script"));
    }
    let table = files.read("csv");
    assert!(table.starts_with(
        "host,clock,kernel,workload,depth,variant,vmm,transport,fp,vcpus,sve_vl,ops,level,complete,\
         switchable,quantity,name,per_op,block_size,queue_depth,command,patch,vmm_binary,machine,\
         file,run,settings,vmm_version,packages"
    ));
    let last = csv::Reader::from_reader(table.as_bytes())
        .into_records()
        .last();
    let last = last.unwrap().unwrap();
    assert_eq!((&last[24], &last[25]), ("new.json", "2"));
    assert!(last[26].starts_with("L0 el2=vhe "), "{last:?}");
    assert_mentions(
        &last[26],
        &["; L2 boot_args='=cmd|<script>,\"a\"\n' kernel=7.3 memory=512M"],
    );
}

#[test]
fn text_in_a_result_file_stays_text() {
    let files = Files::with(|new| {
        new["runs"][0]["variant"] = json!("=1+1<script>\u{1b}[2J");
        new["runs"][0]["ns_per_op"] = json!(1234.5);
        new["runs"][1]["levels"][0]["complete"] = json!(false);
    });
    assert!(
        !files
            .report("new.json --html page.html --csv all.csv")
            .text()
            .contains('\u{1b}')
    );
    let (page, table) = (files.read("page.html"), files.read("all.csv"));
    assert!(!page.contains("<script"));
    assert_mentions(
        &page,
        &[
            "=1+1&lt;script&gt;",
            "<svg",
            "MDSCR_EL1",
            "* Partial",
            "not hardware time",
        ],
    );
    assert_mentions(
        &table,
        &[
            ",'=1+1<script>",
            ",ns,,1234.5,",
            ",0,false,true,sysreg,MDSCR_EL1,",
        ],
    );
}

#[test]
fn only_the_fields_of_the_contract_are_needed() {
    let files = Files::with(|new| {
        *new = json!({"format": 1, "environment": {"host": "emulator", "clock": "virtual", "kernel": "7.3.8"},
            "runs": [{"workload": "mmio", "depth": 1, "variant": "fp", "vmm": "nestvm", "transport": "pci",
                "fp": "sve", "ops": 10, "ns_per_op": 4500.0, "levels": [{"level": 0, "complete": true,
                    "traps_per_op": 2.0, "by_class": {"SVE": 1.0}, "by_sysreg": {}}]}]});
    });
    assert_mentions(
        &files.report("new.json").text(),
        &["Linux 7.3.8", "4.50", "SVE 1.00"],
    );
}

#[test]
fn a_file_that_cannot_be_used_is_refused_and_kept() {
    for (field, value, expected) in [
        ("/format", json!(2), "upgrade nestvm"),
        ("/runs", json!([]), "holds no runs"),
        ("/runs/1/levels", json!([]), "run 2 is damaged"),
        ("/runs/0/levels/0/by_class/ERET", json!(-1), "out of range"),
        (
            "/runs/0/ns_per_op",
            json!("fast"),
            "not what `nestvm measure --out` writes",
        ),
    ] {
        let files = Files::with(|new| *new.pointer_mut(field).unwrap() = value);
        assert_mentions(
            &files.report("old.json new.json").error(125),
            &["new.json", expected],
        );
    }
    let files = Files::with(|_| ());
    assert_mentions(
        &files.report("new.json --csv ./new.json").error(125),
        &["also an input"],
    );
    files.report("new.json").expect_status(0);
}

#[test]
fn no_output_costs_another_or_opens_a_private_file() {
    let files = Files::with(|_| ());
    let log = files.0.path().join("log");
    fs::write(&log, "kept\n").unwrap();
    let appending = File::options().append(true).open(&log).unwrap();
    files
        .report("old.json --csv /dev/stdout")
        .stdout(appending)
        .expect_status(0);
    assert_mentions(&files.read("log"), &["kept\n", "quantity", "amplification"]);

    let error = files.report("old.json --csv out --html ./out").error(125);
    assert_mentions(&error, &["two formats"]);

    fs::set_permissions(&log, Permissions::from_mode(0o600)).unwrap();
    files.report("old.json --csv log").expect_status(0);
    assert!(!files.read("log").contains("kept"));
    assert_eq!(log.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn an_endless_file_is_refused_at_the_limit() {
    assert_mentions(
        &nestvm("report /dev/zero").error(125),
        &["limit of 65536 KiB"],
    );
}

#[test]
fn an_interrupted_report_leaves_only_whole_files() {
    let files = Files::with(|_| ());
    let at = |name| files.0.path().join(name);
    // Nobody reads the pipe, so the command cannot end by itself.
    Command::new("mkfifo").arg(at("pipe")).expect_status(0);
    let mut report = files.report("old.json --html page.html --csv pipe");
    let mut report = report.spawn().unwrap();
    while !at("page.html").exists() {
        assert_eq!(report.try_wait().unwrap(), None);
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    kill_process(Pid::from_child(&report), Signal::TERM).unwrap();
    assert_eq!(report.wait().unwrap().signal(), Some(libc::SIGTERM));
    assert!(files.read("page.html").trim_end().ends_with("</html>"));
    assert_eq!(fs::read_dir(&files.0).unwrap().count(), 4);
}
