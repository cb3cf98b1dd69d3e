//! Cloud Hypervisor.

use nestvm_vmm::config::{Drive, HugePages};

use super::invocation::{Boot, Invocation, on_or_off};
use crate::vm::config::VSOCK_SOCKET;

pub fn invocation(boot: &Boot) -> Invocation {
    let (config, guest_cid) = (&boot.config, boot.guest_cid);
    let machine = &config.machine_config;
    let mut words = Invocation::default();
    words.flags("--serial tty --console off");
    words.option("--cpus", format!("boot={}", machine.vcpu_count));
    let thp = on_or_off(machine.huge_pages == HugePages::Transparent);
    words.option(
        "--memory",
        format!("size={}M,thp={thp}", machine.mem_size_mib),
    );
    words.boot(config, ["--kernel", "--initramfs", "--cmdline"]);
    words.option("--vsock", format!("cid={guest_cid},socket={VSOCK_SOCKET}"));
    let disk = |drive: &Drive| {
        let (path, read_only) = (drive.path_on_host.display(), on_or_off(drive.is_read_only));
        let direct = if drive.direct { ",direct=on" } else { "" };
        format!("path=\"{path}\",readonly={read_only},image_type=raw{direct}")
    };
    words.list("--disk", config.drives.iter().map(disk));
    let interfaces = config.network_interfaces.iter();
    words.list(
        "--net",
        interfaces.map(|interface| format!("tap={}", interface.host_dev_name)),
    );
    words
}
