//! Times against L1's, and their spread, in tables and in charts.

use serde_json::{Value, json};

use super::{Files, WITH_SETTINGS, between};
use crate::harness::{Invocation, assert_mentions};

/// A run of the sample's at `depth`, which takes `us`. `fields` replace its own.
fn run_at(depth: usize, us: f64, fields: Value) -> Value {
    let mut run = serde_json::from_str::<Value>(WITH_SETTINGS).unwrap()["runs"][0].take();
    let level = |number| {
        let mut level = run["levels"][0].clone();
        level["level"] = json!(number);
        level
    };
    run["levels"] = Value::from_iter((0..depth).map(level));
    let mut settings = vec![run["settings"][0].clone(); depth];
    settings[0]["memory"] = json!(format!("{depth}000M"));
    settings.push(run["settings"][2].take());
    run["settings"] = json!(settings);
    (run["depth"], run["ns_per_op"]) = (json!(depth), json!(us * 1e3));
    for (name, value) in fields.as_object().unwrap() {
        run[name] = value.clone();
    }
    run
}

fn with_runs(runs: &[Value]) -> Files {
    Files::of(WITH_SETTINGS, |new| new["runs"] = json!(runs))
}

/// The cells of the column `vs L1`.
fn ratios(text: &str) -> Vec<&str> {
    let is_ratio = |word: &&str| {
        let number = word.strip_suffix('x');
        *word == "?" || number.is_some_and(|number| number.parse::<f64>().is_ok())
    };
    text.split_whitespace().filter(is_ratio).collect()
}

/// The page of `new.json`, as its opening and the rest.
fn halves_of_page(files: &Files) -> [String; 2] {
    files.report("new.json --html html").expect_status(0);
    let page = files.read("html");
    <[_; 2]>::from(page.split_once("<h3").unwrap()).map(String::from)
}

fn widths_of_bars(html: &str) -> Vec<&str> {
    let bars = between(html, "<i class=\"bar\"", ">").into_iter();
    bars.map(|bar| between(bar, "width:", "%")[0]).collect()
}

#[test]
fn each_time_is_given_against_the_same_run_at_depth_1() {
    let files = with_runs(&[
        run_at(1, 10.0, json!({"io": "direct"})),
        run_at(1, 20.0, json!({"io": "direct", "variant": "fp"})),
        run_at(2, 14.5, json!({"io": "direct"})),
        run_at(2, 60.0, json!({"io": "relay", "variant": "fp"})),
        run_at(
            3,
            250.0,
            json!({"io": "relay", "fell_back_at": 2, "ops": 7}),
        ),
    ]);
    let text = files.report("new.json").text();
    assert_eq!(ratios(&text), ["1.00x", "1.00x", "1.45x", "3.00x", "25.0x"]);
    let [_, tables] = halves_of_page(&files);
    assert_mentions(&tables, &["<th>vs L1</th>", "<td>1.45x</td>", "<dt>vs L1"]);
}

#[test]
fn a_run_that_differs_in_more_than_depth_gives_no_ratio() {
    let with_setting = |level: usize, name: &str| {
        let mut run = run_at(2, 30.0, json!({}));
        run["settings"][level][name] = json!("other");
        run
    };
    let fields = [
        json!({"variant": "fp"}),
        json!({"vmm": "qemu"}),
        json!({"cpu": "neoverse-n2"}),
        json!({"vcpus": 2}),
        json!({"kernel": "6.18.15"}),
        json!({"machine": "ssh://other"}),
    ];
    let others = fields.map(|fields| run_at(2, 30.0, fields)).into_iter();
    for other in others.chain([with_setting(2, "memory"), with_setting(0, "kernel")]) {
        let mut runs = vec![run_at(1, 10.0, json!({})), other];
        let text = with_runs(&runs).report("new.json").text();
        assert!(!text.contains("vs L1"), "{text}");
        runs.push(run_at(3, 50.0, json!({})));
        let text = with_runs(&runs).report("new.json").text();
        assert_eq!(ratios(&text), ["1.00x", "?", "5.00x"], "{text}");
    }
}

#[test]
fn a_ratio_keeps_to_its_clock_and_its_host_and_prefers_its_file() {
    let file = |runs: &[Value]| with_runs(runs).read("new.json");
    let at = |depth, us| run_at(depth, us, json!({}));
    let l1 = file(&[at(1, 10.0)]);
    for (field, value, expected) in [
        ("nestvm", "9.9.9", &["1.00x", "3.00x"][..]),
        ("clock", "wall", &[]),
        ("host_description", "another", &[]),
    ] {
        let files = Files::of(&l1, |new| {
            new["runs"] = json!([at(2, 30.0)]);
            new["environment"][field] = json!(value);
        });
        assert_eq!(ratios(&files.report("old.json new.json").text()), expected);
    }
    let files = Files::of(&file(&[at(1, 10.0), at(2, 30.0)]), |new| {
        new["runs"] = json!([at(1, 20.0), run_at(2, 40.0, json!({"io": "direct"}))]);
    });
    let text = files.report("old.json new.json").text();
    assert_eq!(ratios(&text), ["1.00x", "1.00x", "3.00x", "2.00x"]);
}

#[test]
fn the_page_opens_with_every_workload_against_l1_on_one_scale() {
    let at = |workload: &str, depth, us| run_at(depth, us, json!({"workload": workload}));
    let [opening, rest] = halves_of_page(&with_runs(&[
        at("mmio", 1, 1.0),
        at("mmio", 2, 100.0),
        at("<b>mine", 1, 500.0),
        at("<b>mine", 2, 5000.0),
        at("timer", 2, 9.0),
    ]));
    assert_eq!(widths_of_bars(&opening), ["100.0", "50.0"]);
    assert_mentions(
        &opening,
        &[
            ">100x<",
            ">10.0x<",
            ">&lt;b&gt;mine<",
            "only in the tables: timer.",
        ],
    );
    assert!(!opening.contains("<b>mine"));
    for anchor in between(&opening, "href=\"#", "\"") {
        assert_mentions(&rest, &[&format!("id=\"{anchor}\"")]);
    }

    // No time is too odd to draw.
    for (l1, l2) in [(0.0, 1.0), (1.0, 0.0), (1e-300, 1e14), (1e-200, 1.0)] {
        let [opening, _] = halves_of_page(&with_runs(&[at("mmio", 1, l1), at("mmio", 2, l2)]));
        assert!(
            !opening.contains("NaN") && !opening.contains("inf"),
            "{opening}"
        );
    }
    let [opening, _] = halves_of_page(&Files::with(|_| ()));
    assert_mentions(&opening, &["--depth 1,2,3"]);
}

#[test]
fn the_bars_of_a_workload_share_a_scale() {
    let runs = [(1, 7.0), (2, 103.0)].map(|(depth, traps)| {
        let mut run = run_at(depth, traps, json!({}));
        for level in run["levels"].as_array_mut().unwrap() {
            level["traps_per_op"] = json!(traps);
            (level["by_class"], level["by_sysreg"]) = (json!({"ERET": traps}), json!({}));
        }
        run
    });
    let [_, rest] = halves_of_page(&with_runs(&runs));
    // The times, L0's traps, and then each level's classes.
    assert_eq!(
        widths_of_bars(&rest),
        ["6.8", "100.0", "6.8", "100.0", "6.8", "100.0", "100.0"]
    );
}

#[test]
fn rounds_that_differ_show_their_lowest_and_highest() {
    let rounds = |us: [f64; 3], traps: [f64; 3]| json!({"rounds": {"ns_per_op": us.map(|us| us * 1e3), "l0_traps_per_op": traps}});
    let files = with_runs(&[
        run_at(1, 100.0, rounds([75.0, 131.0, 94.0], [2.0; 3])),
        run_at(2, 200.0, rounds([400.0, 100.0, 100.0], [29.0, 3.5, 3.5])),
    ]);
    let [opening, rest] = halves_of_page(&files);
    for tables in [&files.report("new.json").text(), &rest] {
        assert_mentions(tables, &["75.0 to 131", "100 to 400", "3.50 to 29.0"]);
    }
    let line = "class=\"rounds\" style=\"left:0.0%;width:100.0%\"";
    assert_mentions(&opening, &["75.0–131", "2.00x", "1.00–4.00", line]);
    assert_eq!(rest.matches("class=\"rounds\"").count(), 3);

    let steady = with_runs(&[run_at(1, 9.0, rounds([9.0; 3], [2.0; 3]))]);
    assert!(!halves_of_page(&steady)[1].contains("<th>range</th>"));
}

#[test]
fn five_scattered_rounds_are_not_told_to_be_five() {
    let rounds = json!({"ns_per_op": [1e3, 1e3, 1e3, 1e3, 6e3], "l0_traps_per_op": []});
    let files = with_runs(&[run_at(1, 2.0, json!({"rounds": rounds}))]);
    let text = files.report("new.json").text();
    assert!(
        text.contains("too wide") && !text.contains("--repeat 5"),
        "{text}"
    );
}
