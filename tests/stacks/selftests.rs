//! `nestvm check selftests`

use std::fs;

use crate::harness::{Invocation, assert_mentions, nestvm};

#[test]
fn a_selftest_runs_at_both_levels_on_both_kernels() {
    let logs = tempfile::tempdir().unwrap();
    let report = nestvm("check selftests --test host_sve --json --logs")
        .arg(logs.path())
        .json();
    assert_eq!(report["passed"], true);

    let results = report["results"].as_array().unwrap();
    let runs: Vec<_> = results.iter().filter(|r| r["test"] == "host_sve").collect();
    let places: Vec<_> = runs.iter().map(|run| &run["place"]).collect();
    assert_eq!(places, ["l0", "l1", "l1-nv0"]);
    assert!(runs.iter().all(|run| run["variant"] == "tuned"));
    for verdict in runs.iter().flat_map(|run| [&run["stock"], &run["series"]]) {
        assert_eq!(verdict["status"], "pass", "{verdict}");
        let output = fs::read_to_string(verdict["output"].as_str().unwrap()).unwrap();
        assert_mentions(&output, &["Running VCPU"]);
    }
}

#[test]
fn an_unknown_selftest_is_refused_with_the_known_ones() {
    let error = nestvm("check selftests --test fp-stres").error(125);
    assert_mentions(&error, &["'fp-stres'", "fp-stress", "hello_el2"]);
}
