//! Drives `nestvm-vmm` with `fctools`, an SDK that was written for Firecracker.
//!
//! The working directory holds `Image`, `initrd` and `disk`. The arguments are a shell command that
//! checks the guest from outside, and a line for its console that makes it stop.

use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Result, bail, ensure};
use fctools::process_spawner::DirectProcessSpawner;
use fctools::runtime::tokio::TokioRuntime;
use fctools::vm::api::VmApi;
use fctools::vm::configuration::{InitMethod, VmConfiguration, VmConfigurationData};
use fctools::vm::models::{
    BootSource, CreateSnapshot, Drive, DriveCacheType, LoggerSystem, MachineConfiguration,
    MetricsSystem, NetworkInterface, SnapshotType, VsockDevice,
};
use fctools::vm::shutdown::{VmShutdownAction, VmShutdownMethod};
use fctools::vm::snapshot::PrepareVmFromSnapshotOptions;
use fctools::vmm::arguments::{VmmApiSocket, VmmArguments};
use fctools::vmm::executor::unrestricted::UnrestrictedVmmExecutor;
use fctools::vmm::installation::VmmInstallation;
use fctools::vmm::ownership::VmmOwnershipModel;
use fctools::vmm::resource::system::ResourceSystem;
use fctools::vmm::resource::{CreatedResourceType, MovedResourceType, ResourceType};

type Vm = fctools::vm::Vm<UnrestrictedVmmExecutor, DirectProcessSpawner, TokioRuntime>;
type Resources = ResourceSystem<DirectProcessSpawner, TokioRuntime>;

const PATIENCE: Duration = Duration::from_secs(120);
const INPUT: ResourceType = ResourceType::Moved(MovedResourceType::Copied);
const OUTPUT: ResourceType = ResourceType::Created(CreatedResourceType::File);

fn main() -> Result<()> {
    let [_, check, last_words] = &env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: nestvm-test-fctools CHECK LAST_WORDS");
    };
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().build()?;
    runtime.block_on(live_twice(check, last_words))
}

async fn live_twice(check: &str, last_words: &str) -> Result<()> {
    let mut resources = Resources::new(
        DirectProcessSpawner,
        TokioRuntime,
        VmmOwnershipModel::Shared,
    );
    let configuration = VmConfiguration::New {
        init_method: InitMethod::ViaApiCalls,
        data: describe_machine(&mut resources)?,
    };
    let installation = VmmInstallation::new("nestvm-vmm", "no jailer", "no snapshot editor");
    let mut first = Vm::prepare(executor("first")?, resources, installation, configuration).await?;
    first.start(PATIENCE).await?;
    ensure!(first.get_machine_configuration().await?.mem_size_mib == 160);
    run(check)?;

    first.pause().await?;
    ensure!(first.get_info().await?.is_paused);
    let resources = first.get_resource_system_mut();
    let request = CreateSnapshot {
        snapshot_type: Some(SnapshotType::Full),
        snapshot: resources.create_resource("state", ResourceType::Produced)?,
        mem_file: resources.create_resource("memory", ResourceType::Produced)?,
    };
    let snapshot = first.create_snapshot(request).await?;
    first.resume().await?;
    run(check)?;
    first.flush_metrics().await?;
    stop(&mut first, VmShutdownMethod::PauseThenKill).await?;
    // Firecracker too leaves it behind.
    fs::remove_file("vsock")?;

    let options = PrepareVmFromSnapshotOptions {
        executor: executor("second")?,
        process_spawner: DirectProcessSpawner,
        runtime: TokioRuntime,
        moved_resource_type: MovedResourceType::Copied,
        ownership_model: VmmOwnershipModel::Shared,
        track_dirty_pages: Some(false),
        resume_vm: Some(true),
        network_overrides: Vec::new(),
    };
    let mut second = snapshot.prepare_vm(&mut first, options).await?;
    second.start(PATIENCE).await?;
    ensure!(!second.get_info().await?.is_paused);
    run(check)?;
    let line = VmShutdownMethod::WriteToSerial(format!("{last_words}\n").into());
    ensure!(
        stop(&mut second, line).await?,
        "the VMM did not exit with 0"
    );
    Ok(second.cleanup().await?)
}

fn describe_machine(resources: &mut Resources) -> Result<VmConfigurationData> {
    Ok(VmConfigurationData {
        boot_source: BootSource {
            kernel_image: resources.create_resource("Image", INPUT)?,
            initrd: Some(resources.create_resource("initrd", INPUT)?),
            boot_args: Some("console=ttyS0 quiet rdinit=/guest".into()),
        },
        machine_configuration: MachineConfiguration {
            vcpu_count: 1,
            mem_size_mib: 160,
            smt: None,
            track_dirty_pages: None,
            huge_pages: None,
        },
        drives: vec![Drive {
            drive_id: "data".into(),
            is_root_device: false,
            block: Some(resources.create_resource("disk", INPUT)?),
            cache_type: Some(DriveCacheType::Writeback),
            partuuid: None,
            is_read_only: None,
            rate_limiter: None,
            io_engine: None,
            socket: None,
        }],
        network_interfaces: vec![NetworkInterface {
            iface_id: "eth0".into(),
            host_dev_name: "tap0".into(),
            guest_mac: Some("06:00:0a:00:00:02".into()),
            rx_rate_limiter: None,
            tx_rate_limiter: None,
        }],
        vsock_device: Some(VsockDevice {
            guest_cid: 3,
            uds: resources.create_resource("vsock", ResourceType::Produced)?,
        }),
        logger_system: Some(LoggerSystem {
            logs: Some(resources.create_resource("log", OUTPUT)?),
            level: None,
            show_level: Some(true),
            show_log_origin: None,
            module: None,
        }),
        metrics_system: Some(MetricsSystem {
            metrics: resources.create_resource("metrics", OUTPUT)?,
        }),
        pmem_devices: Vec::new(),
        cpu_template: None,
        balloon_device: None,
        memory_hotplug_configuration: None,
        mmds_configuration: None,
        entropy_device: None,
    })
}

fn executor(socket: &str) -> Result<UnrestrictedVmmExecutor> {
    let socket = VmmApiSocket::Enabled(env::current_dir()?.join(socket));
    Ok(UnrestrictedVmmExecutor::new(VmmArguments::new(socket)))
}

fn run(script: &str) -> Result<()> {
    let status = Command::new("sh").args(["-ec", script]).status()?;
    ensure!(status.success(), "the check ended with {status}");
    Ok(())
}

/// Returns whether the VMM exited with 0.
async fn stop(vm: &mut Vm, method: VmShutdownMethod) -> Result<bool> {
    let action = VmShutdownAction {
        method,
        timeout: Some(PATIENCE),
        graceful: true,
    };
    Ok(vm.shutdown([action]).await?.exit_status.success())
}
