//! Firecracker.

use nestvm_vmm::config::{Drive, NetworkInterface, VmConfig};
use serde_json::{Value, json};

use super::invocation::{Boot, Invocation};

pub fn invocation(boot: &Boot) -> Invocation {
    Invocation::with_file(boot, file(&boot.config).to_string())
}

fn file(config: &VmConfig) -> Value {
    let drive = |drive: &Drive| {
        json!({
            "drive_id": drive.drive_id,
            "path_on_host": drive.path_on_host,
            "is_root_device": false,
            "is_read_only": drive.is_read_only,
            "cache_type": drive.cache_type,
            "io_engine": "Sync",
        })
    };
    let interface = |interface: &NetworkInterface| json!({"iface_id": interface.iface_id, "host_dev_name": interface.host_dev_name});
    // KVM's feature bits 6 and 5 are pointer authentication, and bit 4 is SVE.
    let pointer_auth = u8::from(config.nested.pointer_auth);
    let sve = u8::from(config.nested.sve_vl.is_some());
    let features = format!("0b{pointer_auth}{pointer_auth}{sve}xxxx");
    json!({
        "boot-source": config.boot_source,
        "machine-config": config.machine_config,
        "cpu-config": {"vcpu_features": [{"index": 0, "bitmap": features}]},
        "drives": Value::from_iter(config.drives.iter().map(drive)),
        "network-interfaces": Value::from_iter(config.network_interfaces.iter().map(interface)),
        "vsock": config.vsock,
        "balloon": config.balloon,
    })
}
