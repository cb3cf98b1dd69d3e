//! Plans from command lines, with made-up facts. Nothing is built or booted.

use std::fmt::Write;

use clap::Parser;
use nestvm_images::{PageSize, RootDisk};
use nestvm_protocol::check::FpCheck;
use nestvm_protocol::{Guest, IoEnd, Kind, Network, Role, Vhost};

use super::workloads::{Need, WORKLOADS, Workload};
use super::*;
use crate::host::Host;
use crate::options::{Description, Kernel, RootOverlay, StackArgs, UsersDisk, UsersShare};

/// `UPDATE_SAMPLES=1 cargo test` writes it anew.
const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/samples/plans.txt");

#[derive(Parser)]
struct Words {
    #[command(flatten)]
    stack: StackArgs,
    #[arg(long, value_delimiter = ',')]
    workload: Vec<String>,
    #[arg(long, default_value_t)]
    reach: IoEnd,
    #[arg(long)]
    delay: Option<u32>,
    /// Any of rootfs, direct-disk, image, share, net, siblings, check and profile.
    #[arg(long, value_delimiter = ',')]
    with: Vec<String>,
    #[arg(long)]
    gdb: Option<usize>,
    #[arg(long, default_value_t = 1)]
    guests: u8,
}

fn request(words: &str) -> StackRequest {
    let words = Words::parse_from(["test"].into_iter().chain(words.split_whitespace()));
    let description = Description::read(&words.stack).unwrap();
    let shapes = description.shapes(&description.depths().unwrap_or(vec![2]));
    let needs = words
        .workload
        .iter()
        .flat_map(|it| Workload::named(it).unwrap().needs);
    let mut request = StackRequest {
        needs: needs.copied().collect(),
        application: (words.workload.iter()).find_map(|it| Workload::named(it)?.application),
        io_end: words.reach,
        disk_delay_us: words.delay,
        debugged_level: words.gdb,
        peers: words.guests - 1,
        ..StackRequest::new(&shapes[0])
    };
    for thing in &words.with {
        let attached = &mut request.attached;
        match &**thing {
            "rootfs" | "direct-disk" => {
                attached.has_root_disk |= thing == "rootfs";
                attached.disks.push(UsersDisk {
                    path: format!("/{thing}.img").into(),
                    read_only: false,
                    bypass_cache: thing == "direct-disk",
                });
            }
            "image" => {
                let base = RootDisk {
                    disk: "/image.img".into(),
                    ..Default::default()
                };
                attached.image = Some(RootOverlay {
                    base,
                    changes: None,
                });
            }
            "share" => attached.shares.push(UsersShare {
                folder: "/home/src".into(),
                mount_point: "/src".into(),
                read_only: false,
            }),
            "net" => attached.network = Some(Default::default()),
            "siblings" => request.has_siblings = true,
            "profile" => request.is_profiled = true,
            "check" => {
                let (phases, always_on) = Default::default();
                request.check = Some(FpCheck {
                    phases,
                    cycles: 1,
                    always_on,
                });
            }
            other => panic!("{other}"),
        }
    }
    request
}

/// As the launcher does it, with files of the usual sizes and every kernel as `kernel` says.
fn plan_with(request: &StackRequest, host: Host, kernel: FileFacts) -> Result<Plan> {
    let mut facts = Facts {
        host,
        is_remote: false,
        pages: PageSize::Kib4,
        network: Some(Network::EMULATED),
        temp_overlay: "/changes.img".into(),
        files: Vec::new(),
    };
    for spec in plan(request, &facts)?.files {
        let found = match spec {
            FileSpec::Kernel(_) => kernel,
            _ => of_mib(6),
        };
        facts.files.push((spec, found));
    }
    plan(request, &facts)
}

fn of_mib(mib: u64) -> FileFacts {
    FileFacts {
        bytes: mib << 20,
        ..Default::default()
    }
}

fn planned(words: &str) -> Result<Plan> {
    let host = if words.contains("--host kvm") {
        Host::Kvm
    } else {
        Host::Emulator
    };
    plan_with(&request(words), host, of_mib(10))
}

fn sizes(plan: Result<Plan>) -> Vec<u32> {
    let levels = plan.unwrap().levels;
    levels.iter().map(|level| level.config.memory.mib).collect()
}

fn kernels(words: &str) -> Vec<String> {
    let plan = planned(words).unwrap();
    let machines = plan
        .machine
        .iter()
        .chain(plan.root.descendants().map(|it| &it.machine));
    machines
        .map(|machine| kernel_of(&plan, machine).to_string())
        .collect()
}

fn kernel_of<'a>(plan: &'a Plan, machine: &Machine) -> &'a Kernel {
    match &plan.files[machine.kernel.0] {
        FileSpec::Kernel(kernel) => kernel,
        other => panic!("{other:?}"),
    }
}

fn describe(plan: &Plan, node: &Node, guest: Option<&Guest>, out: &mut String) -> std::fmt::Result {
    let role = match &node.role {
        Role::Work(worker) if worker.accepts_sessions => "Work, sessions".into(),
        other => format!("{other:?}").split('(').next().unwrap().to_owned(),
    };
    write!(out, "{}: {role}", node.id)?;
    (node.guests.iter().flat_map(|it| &it.servers))
        .try_for_each(|server| write!(out, ", serves {server:?}"))?;
    if let Some(client) = &node.client {
        write!(out, ", client of {:?} in {:?}", client.server, client.image)?;
    }
    let flags = [
        (node.reports.symbols, "symbols"),
        (node.reports.trap_log, "trap log"),
        (node.reports.health, "health"),
        (guest.is_some_and(|it| it.steal_time), "steal time"),
        (guest.is_some_and(|it| it.has_balloon), "balloon"),
        (
            guest.is_some_and(|it| it.machine.config.pages == nestvm_protocol::Pages::Small),
            "small pages",
        ),
    ];
    (flags.iter().filter(|(is_on, _)| *is_on)).try_for_each(|(_, name)| write!(out, ", {name}"))?;
    if let Some(guest) = guest {
        write!(out, ", in {}", guest.vmm)?;
        if guest.vsock != Vhost::No {
            write!(out, ", vhost-vsock {:?}", guest.vsock)?;
        }
    }
    if let Some(machine) = guest.map(|it| &it.machine).or(plan.machine.as_ref()) {
        let (config, kernel) = (&machine.config, kernel_of(plan, machine));
        let modules = if machine.modules.is_some() {
            " with modules"
        } else {
            ""
        };
        let arguments = [&machine.boot_args.join(" "), &*config.boot_args].join(" ");
        let (vcpus, memory, arguments) = (config.vcpus, config.memory, arguments.trim());
        write!(
            out,
            "\n    {kernel}{modules}, {vcpus} x {memory}: {arguments}"
        )?;
    }
    for device in &node.devices {
        write!(out, "\n    {} {:?}: ", device.id, device.route)?;
        match &device.kind {
            Kind::Disk(disk) => {
                write!(out, "{} {:?}", disk.path.display(), disk.purpose)?;
                out.extend((disk.blank_mib > 0).then(|| format!(" of {} MiB", disk.blank_mib)));
                out.extend(disk.read_only.then_some(", read-only"));
                out.extend(disk.bypass_cache.then_some(", uncached"));
                out.extend(disk.delay_us.map(|us| format!(", {us} us late")));
            }
            Kind::Net(net) => write!(out, "{}, vhost {:?}", net.address, net.vhost)?,
            Kind::Share(share) => {
                write!(out, "{} {:?}", share.mount_point.display(), share.channel)?
            }
            // So that a new kind of device needs nothing here.
            #[allow(unreachable_patterns)]
            other => write!(out, "{other:?}")?,
        }
    }
    writeln!(out)?;
    (node.guests.iter()).try_for_each(|guest| describe(plan, &guest.node, Some(guest), out))
}

#[test]
fn plans_are_as_in_the_sample() {
    let stored = std::fs::read_to_string(SAMPLE).unwrap();
    let mut text = String::new();
    for words in stored.lines().filter_map(|line| line.strip_prefix("# ")) {
        text += &format!("# {words}\n");
        match planned(words) {
            Ok(plan) => {
                describe(&plan, &plan.root, None, &mut text).unwrap();
                text.extend(plan.fallback.map(|it| format!("{it:?}\n")));
                text.extend(plan.notices.iter().map(|it| format!("{it}\n")));
            }
            Err(refusal) => text += &format!("refused: {refusal:#}\n"),
        }
        text += "\n";
    }
    if std::env::var_os("UPDATE_SAMPLES").is_some() {
        return std::fs::write(SAMPLE, text).unwrap();
    }
    assert!(!text.is_empty());
    for (stored, planned) in stored.split("\n\n").zip(text.split("\n\n")) {
        assert!(
            stored == planned,
            "stored:\n{stored}\n\nplanned:\n{planned}"
        );
    }
}

#[test]
fn every_workload_gets_a_node_that_can_run_it_and_a_row_in_the_manual() {
    let manual = include_str!("../../../docs/workloads.md");
    for workload in WORKLOADS.iter() {
        let name = workload.name;
        assert!(manual.contains(&format!("\n| `{name}` |")), "{name}");
        assert_eq!(
            Workload::named(name),
            Some(workload),
            "{name} is there twice"
        );
        let root = planned(&format!("--depth 2 --workload {name}"))
            .unwrap()
            .root;
        let [_, l1, l2] = Vec::from_iter(root.subtree())[..] else {
            panic!("{name}");
        };
        let is_guests = matches!(workload.driver, nestvm_protocol::Driver::Guest(_));
        assert_eq!(l1.role == Role::TimeGuest, is_guests, "{name}");
        assert_eq!(l2.worker().is_none(), is_guests, "{name}");
    }
}

#[test]
fn every_vmm_can_be_planned_and_has_a_row_in_the_manual() {
    let manual = include_str!("../../../docs/measuring.md");
    for form in crate::options::Vmm::forms()
        .replace(" or ", ", ")
        .split(", ")
    {
        let name = form.trim_end_matches("=PATH");
        assert!(manual.contains(&format!("\n| `{name}")), "{name}");
        let root = planned(&format!("--depth 2 --vmm {form}")).unwrap().root;
        let vmms = Vec::from_iter(root.descendants().map(|guest| guest.vmm.to_string()));
        assert_eq!(vmms, ["nestvm", name]);
    }
}

#[test]
fn built_hypervisors_take_on_the_hosts_pages() {
    let mut request = request("--depth 3");
    request.shape.levels[0].kernel = "7.3-64k".parse().ok();
    let plan = plan_with(&request, Host::Emulator, of_mib(10)).unwrap();
    let names = plan
        .root
        .descendants()
        .map(|it| kernel_of(&plan, &it.machine).to_string());
    assert_eq!(Vec::from_iter(names), ["7.3-64k", "7.3-64k", "7.3"]);
}

#[test]
fn hypervisors_keep_the_default_kernel_unless_that_would_be_a_second_build() {
    assert_eq!(kernels("--with image"), ["7.3", "7.3", "7.3-system"]);
    assert_eq!(
        kernels("--with image --kconfig ftrace"),
        ["7.3-system + ftrace"; 3]
    );
}

#[test]
fn a_compared_patch_is_all_that_differs_and_spares_a_real_host() {
    let mut request = request("--workload fs-read");
    request.compared_patches = vec!["/my.patch".into()];
    for (host, expected) in [(Host::Emulator, [1, 1, 1]), (Host::Kvm, [0, 1, 1])] {
        let (levels, _) = levels(&request, host).unwrap();
        let patches = |level: &Level| match &level.kernel {
            Kernel::Built { spec, .. } => spec.patches.len(),
            _ => 0,
        };
        assert_eq!(Vec::from_iter(levels.iter().map(patches)), expected);
        let names = levels.iter().map(|level| level.kernel.to_string());
        assert_eq!(Vec::from_iter(names), ["7.3", "7.3", "7.3-system"]);
    }
}

#[test]
fn a_real_host_mounts_no_image_of_the_users() {
    let text = "image = 'a:b'\nserver = 'x'\nready = 'x'\nclient = 'x $NESTVM_OPS $NESTVM_SERVER'\nops = 1";
    let own = Workload::of_application("own", crate::options::Application::parse(text).unwrap());
    for (words, host, is_refused) in [
        ("--depth 1", Host::Kvm, true),
        ("--depth 2 --reach host", Host::Kvm, true),
        ("--depth 2", Host::Kvm, false),
        ("--depth 1", Host::Emulator, false),
    ] {
        let request = StackRequest {
            application: own.application,
            ..request(words)
        };
        assert_eq!(
            plan_with(&request, host, of_mib(10)).is_err(),
            is_refused,
            "{words}"
        );
    }
}

#[test]
fn a_plain_stack_keeps_its_sizes() {
    assert_eq!(sizes(planned("--depth 3")), [1156, 934, 720, 512]);
}

#[test]
fn the_level_with_a_commands_disks_grows_and_those_above_hold_it() {
    let mut request = request("--depth 3 --vcpus 2 --workload command --with net");
    let grown = sizes(plan_with(&request, Host::Emulator, of_mib(10)));
    // It has run out with 720.
    assert!(grown[2] >= 720 + 64, "{grown:?}");
    assert!(grown.windows(2).all(|pair| pair[0] >= pair[1] + 192));

    request.shape.levels[2].options.memory = "730".parse().ok();
    assert_eq!(
        sizes(plan_with(&request, Host::Emulator, of_mib(10)))[2..],
        [730, 512]
    );
}

#[test]
fn what_a_kernel_keeps_grows_with_its_guest() {
    let spare = |kernel, kept: fn(u32) -> u32| {
        let sizes = sizes(plan_with(
            &request("--depth 3 --memory 16G"),
            Host::Emulator,
            kernel,
        ));
        (sizes.windows(2)).all(|pair| pair[0] - kept(pair[0]) > pair[1] + 64)
    };
    assert!(spare(
        FileFacts {
            pages: PageSize::Kib64,
            ..of_mib(10)
        },
        |total| total / 20
    ));
    assert!(spare(
        FileFacts {
            has_kasan: true,
            ..of_mib(10)
        },
        |total| total / 8 + total / 32 + total / 64
    ));
}

#[test]
fn large_files_fit_in_half_of_a_small_level() {
    let plan = plan_with(
        &request("--depth 3 --memory 96"),
        Host::Emulator,
        of_mib(300),
    );
    assert!(sizes(plan)[2] > 300 + 2 * (2 * 300));
}

#[test]
fn a_hypervisor_holds_all_of_its_guests() {
    let mut request = request("--with check,siblings");
    request.needs.insert(Need::ScratchDisk);
    let plan = plan_with(&request, Host::Emulator, of_mib(10)).unwrap();
    let l1 = &plan.root.guests[0];
    for (machine, node) in [
        (plan.machine.as_ref().unwrap(), &plan.root),
        (&l1.machine, &l1.node),
    ] {
        let guests = Vec::from_iter(node.guests.iter().map(|it| it.machine.config.memory.mib));
        assert_eq!(guests.len(), 2);
        assert!(machine.config.memory.mib >= guests.iter().sum::<u32>() + 192);
    }
}
