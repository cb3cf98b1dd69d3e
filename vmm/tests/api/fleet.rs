//! What fleets set before a start or a load.

use std::fs;

use serde_json::json;

use crate::harness::Vmm;

#[test]
fn metadata_is_replaced_and_merged_within_its_limit() {
    let vmm = Vmm::start("--mmds-size-limit 30");
    assert_eq!(vmm.get("/mmds"), json!({}));
    vmm.refuses("PATCH /mmds", "{}", "not initialized");
    vmm.accepts("PUT /mmds", "[1]");
    vmm.accepts(
        "PUT /mmds",
        r#"{"a": {"b": 1},                      "c": 2}"#,
    );
    vmm.accepts("PATCH /mmds", r#"{"a": {"d": 3}, "c": null}"#);
    for method in ["PUT", "PATCH"] {
        let reply = vmm.request(
            &format!("{method} /mmds"),
            &json!({"e": "e".repeat(30)}).to_string(),
        );
        assert!(
            reply.status == 413 && reply.fault().contains("--mmds-size-limit"),
            "{reply:?}"
        );
    }
    assert_eq!(vmm.get("/mmds"), json!({"a": {"b": 1, "d": 3}}));
    let config = r#"{"network_interfaces": ["eth0"]}"#;
    vmm.refuses("PUT /mmds/config", config, "add that first");
}

#[test]
fn metadata_comes_from_a_file_as_an_editor_saves_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "\u{feff}{\r\n  \"name\": \"é\"\r\n}\r\n").unwrap();
    let vmm = Vmm::start(&format!(
        "--mmds-size-limit 13 --metadata {}",
        file.path().display()
    ));
    assert_eq!(vmm.get("/mmds"), json!({"name": "é"}));
}

#[test]
fn metadata_a_template_and_the_serial_port_do_not_keep_a_snapshot_from_loading() {
    let vmm = Vmm::start("--enable-nv2");
    vmm.accepts("PUT /mmds", "{}");
    vmm.accepts("PUT /cpu-config", "{}");
    vmm.refuses(
        "PUT /serial",
        r#"{"serial_out_path": "no/such"}"#,
        "no/such",
    );
    vmm.accepts("PUT /serial", r#"{"serial_out_path": "console"}"#);
    let load = r#"{"snapshot_path": "absent", "mem_file_path": "m"}"#;
    vmm.refuses("PUT /snapshot/load", load, "state file absent");
}

#[test]
fn the_flag_keeps_el2_on_whatever_is_sent() {
    let vmm = Vmm::start("--enable-nv2");
    vmm.accepts("PUT /nested", r#"{"e2h0": true}"#);
    assert_eq!(vmm.get("/vm/config")["nested"]["el2"], true);
    let without = r#"{"vcpu_features": [{"index": 0, "bitmap": "0b0xxxxxxx"}]}"#;
    vmm.refuses("PUT /cpu-config", without, "clear bit 7");
    vmm.refuses(
        "PUT /cpu-config",
        r#"{"vcpu_feature": []}"#,
        "`vcpu_features`?",
    );
}
