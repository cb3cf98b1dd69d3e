//! `nestvm measure`. Trap counts on the emulator are exact, so they can be tested; time is not.

use std::fs;

use serde_json::Value;

use crate::harness::{Invocation, assert_mentions, emulated};

/// A figure of one hypervisor in one run. An absent entry is zero.
pub fn rate(run: &Value, level: usize, pointer: &str) -> f64 {
    let figure = run["levels"][level].pointer(pointer);
    figure.map_or(0.0, |figure| figure.as_f64().unwrap())
}

pub fn runs<const N: usize>(words: &str) -> [Value; N] {
    let results = emulated(&format!("measure --json {words}")).json();
    assert_eq!(results["environment"]["clock"], "virtual");
    results["runs"]
        .as_array()
        .unwrap()
        .clone()
        .try_into()
        .unwrap()
}

fn fp_traps(run: &Value) -> f64 {
    rate(run, 0, "/by_class/FP_ASIMD") + rate(run, 0, "/by_class/SVE")
}

fn the_elision_removes_l3s_fp_traps(kernel: &str) {
    let [off, fp] = runs(&format!(
        "--kernel {kernel} --depth 3 --workload mmio --fp sve --variant off,fp --ops 60"
    ));
    assert!(off["kernel"].as_str().unwrap().starts_with(kernel), "{off}");
    assert_eq!(off["sve_vl"], 256);
    assert!(fp_traps(&off) > 20.0, "{off}");
    assert!(fp_traps(&fp) < 2.0, "{fp}");
    assert!(rate(&fp, 0, "/traps_per_op") < 0.95 * rate(&off, 0, "/traps_per_op"));
    for level in 0..2 {
        assert_eq!(rate(&off, level, "/events/fp_save_skipped"), 0.0);
        assert!(rate(&fp, level, "/events/fp_save_skipped") >= 1.0, "{fp}");
        assert!(rate(&fp, level, "/events/nested_eret") >= 1.0, "{fp}");
    }
}

#[test]
fn the_elision_removes_l3s_fp_traps_on_7_3() {
    the_elision_removes_l3s_fp_traps("7.3");
}

#[test]
fn the_elision_removes_l3s_fp_traps_on_6_18() {
    the_elision_removes_l3s_fp_traps("6.18");
}

#[test]
fn an_operation_at_depth_1_is_one_data_abort() {
    let [mmio, read] = runs("--depth 1 --workload mmio,blk-read --fp none");
    for run in [&mmio, &read] {
        assert!(
            (rate(run, 0, "/by_class/DABT_LOW") - 1.0).abs() < 0.005,
            "{run}"
        );
    }
    assert!(fp_traps(&mmio) < 0.01, "{mmio}");

    let [read] = runs("--depth 1 --workload blk-read --transport mmio");
    assert!(
        (rate(&read, 0, "/by_class/DABT_LOW") - 3.0).abs() < 0.05,
        "{read}"
    );
}

#[test]
fn figures_repeat_and_do_not_depend_on_the_window() {
    let words = "--depth 2 --workload mmio,blk-read --variant fp";
    let short: [_; 2] = runs(&format!("{words} --ops 200"));
    let again: [_; 2] = runs(&format!("{words} --ops 200"));
    let long: [_; 2] = runs(&format!("{words} --ops 1000"));
    assert_eq!(short, again);
    for (short, long) in short.iter().zip(&long) {
        let ratio = rate(short, 0, "/traps_per_op") / rate(long, 0, "/traps_per_op");
        assert!((ratio - 1.0).abs() < 0.03, "{short}\n{long}");
    }
    // Each of these is a read or a write that L1's KVM makes on every exit.
    assert!(
        (rate(&long[0], 0, "/by_sysreg/MDSCR_EL1") - 3.0).abs() < 0.3,
        "{}",
        long[0]
    );
}

#[test]
fn a_stock_host_is_marked_and_explained() {
    let here = tempfile::tempdir().unwrap();
    fs::write(
        here.path().join("stack.toml"),
        "[level.0]\nkernel = '7.3-stock'",
    )
    .unwrap();
    let output = emulated("measure --stack stack.toml --depth 2 --out result.json")
        .args(["--workload=mmio", "--variant=off,fp", "--ops=50"])
        .current_dir(&here)
        .expect_status(0);
    let [tables, progress] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert_mentions(&progress, &["cannot switch the elision at L0"]);
    assert_mentions(&tables, &["* Partial", "could not be switched"]);

    let stored = fs::read(here.path().join("result.json")).unwrap();
    let run = &serde_json::from_slice::<Value>(&stored).unwrap()["runs"][0];
    assert_eq!(
        [0, 1].map(|level| run["levels"][level]["complete"] == true),
        [false, true]
    );
    assert!(rate(run, 0, "/traps_per_op") > 10.0, "{run}");
}
