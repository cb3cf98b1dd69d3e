//! The names that Firecracker's API has had and dropped, which older clients still send.

const REMOVE: &str = "it is gone; remove it";

/// The old name, a present one that shows which object is meant, and what became of the old one.
#[rustfmt::skip]
const RETIRED: [(&str, &str, &str); 20] = [
    ("ht_enabled", "smt", "the field is now `smt`"),
    ("amount_mb", "amount_mib", "the field is now `amount_mib`"),
    ("must_tell_host", "amount_mib", REMOVE),
    ("log_fifo", "log_path", "the field is now `log_path`"),
    ("metrics_fifo", "log_path", "the field is now `metrics_path`, under `metrics`"),
    ("options", "log_path", REMOVE),
    ("allow_mmds_requests", "iface_id", "`network_interfaces` of the MMDS configuration now takes its place"),
    ("state", "iface_id", REMOVE),
    ("state", "drive_id", REMOVE),
    ("permissions", "drive_id", "the field is now `is_read_only`"),
    ("id", "guest_cid", REMOVE),
    ("boot_source_id", "kernel_image_path", REMOVE),
    ("source_type", "kernel_image_path", REMOVE),
    ("local_image", "kernel_image_path", "`kernel_image_path` now takes its place"),
    ("version", "snapshot_type", REMOVE),
    ("action_id", "action_type", REMOVE),
    ("timestamp", "action_type", REMOVE),
    ("payload", "action_type", "PATCH /drives/{drive_id} now rescans a drive"),
    ("BlockDeviceRescan", "InstanceStart", "PATCH /drives/{drive_id} now rescans a drive"),
    ("InstanceHalt", "InstanceStart", "it is gone; send the VMM SIGTERM"),
];

/// What became of the name in serde's "unknown field `a`, expected one of `b`, `c`".
pub fn successor(serde_message: &str) -> Option<&'static str> {
    let mut names = serde_message
        .strip_prefix("unknown ")?
        .split('`')
        .skip(1)
        .step_by(2);
    let (typed, valid) = (names.next()?, Vec::from_iter(names));
    let is_meant = |(old, sibling, _): &&(&str, &str, _)| *old == typed && valid.contains(sibling);
    RETIRED.iter().find(is_meant).map(|(.., fate)| *fate)
}
