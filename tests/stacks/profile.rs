//! `nestvm profile` and `nestvm top`

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Deserializer, Value};

use crate::harness::{Invocation, assert_mentions, emulated, nestvm};
use crate::named::Desk;

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

/// The counters include what the marks vary by, so the window must hold thousands of traps.
#[track_caller]
fn assert_whole(profile: &Value) {
    let counted = number(&profile["run"]["levels"][0]["traps_per_op"]);
    assert!(
        (number(&profile["traps_per_op"]) / counted - 1.0).abs() < 0.01,
        "{profile}"
    );
    assert!(number(&profile["attributed"]) >= 0.99, "{profile}");
}

#[test]
fn a_planted_read_is_named_at_its_level_with_its_count() {
    let here = tempfile::tempdir().unwrap();
    let patch = Path::new(env!("CARGO_MANIFEST_DIR")).join("patches/examples/plant-trap.patch");
    let text = emulated("profile --depth 3 --workload mmio --ops 300 --folded folded")
        .arg("--patch")
        .arg(patch)
        .current_dir(&here)
        .text();
    let added = text
        .split_once("Added")
        .unwrap()
        .1
        .split_once("Removed")
        .unwrap()
        .0;
    let planted = "L2 kvm_timer_vcpu_put reads ID_AA64ISAR0_EL1, in kvm_arch_vcpu_put";
    let row = added
        .lines()
        .find(|line| line.ends_with(planted))
        .expect(&text);
    let figures: Vec<f64> = row.split_whitespace().flat_map(str::parse).collect();
    assert!(
        figures[0] == 0.0 && (1.0..1.05).contains(&figures[1]),
        "{text}"
    );

    let folded = fs::read_to_string(here.path().join("folded")).unwrap();
    let end = "L2:kvm_arch_vcpu_put;L2:kvm_timer_vcpu_put;L2:[reads ID_AA64ISAR0_EL1] 0 300";
    let stack = folded
        .lines()
        .find(|line| line.ends_with(end))
        .expect(&folded);
    assert_mentions(stack, &["L3:nestvm_agent::", "L3:[faults on a write];L2:"]);
}

#[test]
fn a_world_switch_apart_from_its_kernel_is_named() {
    let report =
        emulated("profile --json --cpu neoverse-n2 --depth 2 --workload mmio --kvm-mode hvhe,pkvm")
            .json();
    let profiles = report["profiles"].as_array().unwrap();
    assert_eq!(profiles.len(), 2);
    for (profile, most) in profiles.iter().zip([6.0, 30.0]) {
        assert_whole(profile);
        assert!(number(&profile["traps_per_op"]) < most, "{profile}");
        let served = profile["tree"][0]["children"].as_array().unwrap();
        for function in ["__guest_enter", "kvm_arm_vcpu_enter_exit"] {
            let is_there = |it: &Value| it["function"] == function && it["level"] == 1;
            assert!(served.iter().any(is_there), "{function}: {profile}");
        }
    }
}

#[test]
fn every_trap_of_a_window_has_a_place_in_the_tree_and_an_operation_a_timeline() {
    let here = tempfile::tempdir().unwrap();
    let report = emulated("profile --json --depth 2 --workload blk-read --ops 3000 --trace trace")
        .current_dir(&here)
        .json();
    let profile = &report["profiles"][0];
    assert_whole(profile);
    let doorbell = &profile["tree"][0];
    assert_eq!(
        (&doorbell["level"], &doorbell["function"]),
        (&2.into(), &"vp_notify".into())
    );
    assert_eq!(
        (&doorbell["own_traps"], &doorbell["children"][0]["level"]),
        (&1.0.into(), &1.into())
    );

    let trace: Value =
        serde_json::from_slice(&fs::read(here.path().join("trace")).unwrap()).unwrap();
    let slices = trace["traceEvents"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|event| event["ph"] == "X");
    let doorbells = slices.filter(|slice| slice["name"] == "until vp_notify faults on a write");
    assert_eq!(doorbells.count(), 1, "{trace}");
}

#[test]
fn a_boot_is_profiled_from_its_first_instruction() {
    let report = emulated("profile --json --depth 2 --workload boot --ops 1").json();
    assert_whole(&report["profiles"][0]);
    assert_mentions(&report.to_string(), &["pci_generic_config_read"]);
}

#[test]
fn traps_count_although_the_host_lacks_the_series() {
    let text = emulated("profile --depth 1 --workload mmio --ops 500 --stack /dev/stdin")
        .input(b"[level.0]\nkernel = '7.3-stock'")
        .text();
    assert_mentions(
        &text,
        &["L0 kept no trap log", "its kernel lacks the nestvm series"],
    );
    assert!(text.contains(": 1.0") || text.contains(": 2.0"), "{text}");
}

#[test]
fn a_distributions_kernel_has_its_names_wherever_kaslr_has_put_it() {
    let report = emulated("profile --json --depth 1 --workload blk-read --kernel debian").json();
    assert_whole(&report["profiles"][0]);
    assert_mentions(
        &report["profiles"][0]["tree"][0].to_string(),
        &["virtqueue_notify"],
    );
}

/// The page once a browser has loaded it and run `script`.
fn in_browser(page: &Path, script: &str) -> String {
    let probe = format!(
        "<script>addEventListener('load', () => setTimeout(() => {{ {script} }}))</script>"
    );
    fs::write(page, fs::read_to_string(page).unwrap() + &probe).unwrap();
    Command::new("chromium")
        .args([
            "--headless",
            "--no-sandbox",
            "--dump-dom",
            "--virtual-time-budget=5000",
            "--window-size=1600,900",
        ])
        // The page must need no network, and the browser gets none.
        .args(["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"])
        .arg(format!(
            "--user-data-dir={}",
            page.with_extension("browser").display()
        ))
        .arg(page)
        .text()
}

#[test]
fn a_guests_names_stay_text_in_a_browser() {
    const ATTACK: &str = "</title></svg><script>document[`title`]=`hijacked`</script>";
    let here = tempfile::tempdir().unwrap();
    let at = |name: &str| here.path().join(name);
    let report = emulated("profile --json --depth 2 --html flame.html")
        .script(&format!(
            "sed 's| vp_notify$| {ATTACK}|' /proc/kallsyms >names; mount --bind names /proc/kallsyms
             dd if=/dev/vda of=/dev/null iflag=direct bs=4k count=500"
        ))
        .current_dir(&here)
        .json();
    let page = in_browser(
        &at("flame.html"),
        "const frames = [...document.querySelectorAll('#frames > g')];
         const named = frames.filter(frame => frame.textContent.startsWith('L2:</title>'));
         const width = frame => frame.querySelector('rect').getBoundingClientRect().width;
         const [frame] = named.sort((a, b) => width(b) - width(a)), before = width(frame);
         frame.querySelector('rect').dispatchEvent(new MouseEvent('click', {bubbles: true}));
         document.body.id = `zoomed-${before > 0 && width(frame) > Math.max(before, 1000)}-scripts-${document.querySelectorAll('script').length}`;",
    );
    assert_mentions(
        &page,
        &["<title>Which code causes", "id=\"zoomed-true-scripts-2\""],
    );

    let runs = [&report["profiles"][0]["run"]];
    let results =
        serde_json::json!({"format": 1, "environment": report["environment"], "runs": runs});
    fs::write(at("result.json"), results.to_string()).unwrap();
    nestvm("report result.json --html report.html")
        .current_dir(&here)
        .expect_status(0);
    let page = in_browser(
        &at("report.html"),
        "const text = document.body.innerText;
         document.body.id = `shown-${text.includes('<script>') && text.includes('p99')}-scripts-${document.querySelectorAll('script').length}`;",
    );
    assert_mentions(
        &page,
        &[
            "<title>What nested guests cost",
            "id=\"shown-true-scripts-1\"",
        ],
    );
}

#[test]
fn a_profile_that_cannot_be_taken_is_refused_with_the_cure() {
    for (words, cure) in [
        ("--workload mmio,timer", "once for each"),
        ("--workload mmio --depth 2,3", "once for each"),
        ("--workload mmio --variant off,fp,tuned", "make 3 profiles"),
        ("--workload boot --depth 1", "from --depth 2"),
        (
            "--workload mmio --folded /tmp/same --html /tmp/same",
            "two formats",
        ),
    ] {
        assert_mentions(&nestvm(&format!("profile {words}")).error(125), &[cure]);
    }
    assert_mentions(&nestvm("top --pid 0").error(125), &["no process 0"]);
}

#[test]
fn top_shows_a_busy_stack_and_one_vm() {
    let desk = Desk(tempfile::tempdir().unwrap());
    desk.up("--depth 2");
    desk.exec(
        "setsid sh -c 'while :; do cat /sys/class/rtc/rtc0/since_epoch; done' >/dev/null 2>&1 &",
    );
    let lines = desk.nestvm("top dev --json --count 2").text();
    let readings: Vec<Value> = Deserializer::from_str(&lines)
        .into_iter()
        .flatten()
        .collect();
    let levels = &readings[1]["levels"];
    assert!(number(&levels[1]["by_class"]["DABT_LOW"]) > 0.0, "{lines}");
    assert!(
        number(&levels[0]["by_sysreg"]["HPFAR_EL2"]) > 0.0,
        "{lines}"
    );
    assert_mentions(
        &desk.nestvm("top dev -n 1").text(),
        &["L0", "L1", "DABT_LOW"],
    );

    let mut copy = desk.nestvm("cp --level 0");
    copy.arg(crate::harness::arm64_build("nestvm"))
        .arg("dev:/bin/")
        .expect_status(0);
    let of_one = desk
        .nestvm("exec dev --level 0")
        .script("nestvm top --json -n 1 --pid $(pidof nestvm-vmm)")
        .json();
    assert!(
        number(&of_one["levels"][0]["by_class"]["ERET"]) > 0.0,
        "{of_one}"
    );
}

#[test]
fn the_backported_series_logs_traps_too() {
    let report = emulated("profile --json --kernel 6.18 --depth 2 --workload mmio").json();
    assert_whole(&report["profiles"][0]);
}
