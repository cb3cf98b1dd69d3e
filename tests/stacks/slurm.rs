//! `--host slurm://`, against a slurmctld and a slurmd on loopback.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tempfile::TempDir;

use crate::harness::{Invocation, Killed, assert_mentions, eventually, free_port, nestvm, noise};
use crate::matrix::column;

/// One node.
struct Cluster {
    _daemons: Vec<Killed>,
    home: TempDir,
}

impl Cluster {
    fn start(cpus: u8) -> Self {
        let home = tempfile::tempdir().unwrap();
        let (directory, user) = (home.path().display(), Command::new("id").arg("-un").text());
        let (user, host) = (user.trim(), Command::new("uname").arg("-n").text());
        let host = host.trim().split('.').next().unwrap();
        let (controller, node) = (free_port(), free_port());
        let settings = format!(
            "ClusterName=test\nSlurmctldHost={host}(127.0.0.1)\nSlurmctldPort={controller}\nSlurmdPort={node}
             CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
             AuthType=auth/none\nCredType=cred/none\nSlurmUser={user}\nSlurmdUser={user}
             StateSaveLocation={directory}/state\nSlurmdSpoolDir={directory}/spool
             SlurmctldPidFile={directory}/controller.pid\nSlurmdPidFile={directory}/node.pid
             ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\nMpiDefault=none
             SelectType=select/cons_tres\nSelectTypeParameters=CR_CPU_Memory\nDefMemPerCPU=100
             SlurmdParameters=config_overrides\nReturnToService=2
             NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus} RealMemory=4096
             PartitionName=arm Nodes=ALL Default=YES\n"
        );
        fs::write(home.path().join("slurm.conf"), settings).unwrap();
        fs::write(home.path().join("cgroup.conf"), "CgroupPlugin=cgroup/v1\n").unwrap();
        for name in ["state", "spool", "tmp"] {
            fs::create_dir(home.path().join(name)).unwrap();
        }
        let mut cluster = Self {
            _daemons: Vec::new(),
            home,
        };
        for daemon in ["/usr/sbin/slurmctld", "/usr/sbin/slurmd"] {
            let mut command = cluster.with(Command::new(daemon));
            cluster._daemons.push(Killed(
                command.arg("-D").stderr(Stdio::null()).spawn().unwrap(),
            ));
        }
        eventually(|| cluster.ask("sinfo") == "idle\n");
        cluster
    }

    fn with(&self, mut command: Command) -> Command {
        command.env("SLURM_CONF", self.home.path().join("slurm.conf"));
        command
            .env("TMPDIR", self.home.path().join("tmp"))
            .current_dir(&self.home);
        command
    }

    /// The states of the nodes, or of the jobs.
    fn ask(&self, program: &str) -> String {
        let answer = self
            .with(Command::new(program))
            .args(["--noheader", "--format=%T"])
            .output();
        String::from_utf8(answer.unwrap().stdout).unwrap()
    }

    fn await_clean_up(&self) {
        eventually(|| self.ask("squeue").is_empty());
        assert_eq!(
            fs::read_dir(self.home.path().join("tmp")).unwrap().count(),
            0
        );
    }
}

#[test]
fn stacks_run_as_jobs_which_an_interrupt_cancels_and_a_resume_completes() {
    // A second job has to wait.
    let cluster = Cluster::start(1);
    let data = noise(300_000);
    let mut run = cluster.with(nestvm(
        "run --depth 0 --host slurm:///emulator --timeout 1200",
    ));
    assert!(
        run.input(&data)
            .script("cat; exit 7")
            .expect_status(7)
            .stdout
            == data
    );
    let error = cluster.with(nestvm("run --host slurm://absent")).error(125);
    assert_mentions(&error, &["slurm://absent", "nvalid partition"]);

    let words = "measure --host slurm://arm/emulator --depth 1 --workload pagefault --ops 100 \
                 --variant off,fp,tuned --timeout 1200 --out result.json --resume --json";
    let mut measure = cluster
        .with(nestvm(words))
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    eventually(|| cluster.home.path().join("result.json").exists());
    assert_mentions(&cluster.ask("squeue"), &["PENDING"]);
    kill_process(Pid::from_child(&measure), Signal::INT).unwrap();
    assert_eq!(measure.wait().unwrap().code(), Some(130));
    cluster.await_clean_up();

    let output = cluster.with(nestvm(words)).expect_status(0);
    assert_mentions(
        &String::from_utf8_lossy(&output.stderr),
        &["resuming with 1 of 3"],
    );
    let results = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(column(&results, "variant"), json!(["off", "fp", "tuned"]));
    assert_eq!(results["runs"][0]["machine"], "slurm://arm");
    cluster.await_clean_up();
}

#[test]
fn a_job_on_a_wall_clock_has_all_of_its_nodes_processors() {
    let cluster = Cluster::start(2);
    let words = "measure --host slurm:///emulator --real-time --depth 1 --vcpus 3 -- sleep 9999";
    let measure = cluster.with(nestvm(words)).stderr(Stdio::piped()).spawn();
    let mut measure = Killed(measure.unwrap());
    let mut messages = BufReader::new(measure.0.stderr.take().unwrap()).lines();
    let mut await_message = |part| assert!(messages.any(|line| line.unwrap().contains(part)));
    await_message("3 vCPUs, but slurm:// has processors for only 2");
    await_message("L0 is up");
    // A cluster that confines tasks gives each what its step has.
    let steps = cluster
        .with(Command::new("scontrol"))
        .args(["show", "step"])
        .text();
    assert_mentions(&steps, &[" CPUs=2 "]);
    kill_process(Pid::from_child(&measure.0), Signal::INT).unwrap();
    assert_mentions(&messages.last().unwrap().unwrap(), &["interrupted"]);
    cluster.await_clean_up();
}
