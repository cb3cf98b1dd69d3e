//! Sets up the driver that a job names.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, bail};
use nestvm_protocol::{Driver, Job, Node, Peer, Purpose};

use super::block::Transfers;
use super::ping_pong::PingPong;
use super::work::Work;
use super::{command, folder, install, kernel, messaging, mixed, mmio, socket};
use crate::link::{Assignment, dial_hypervisor};

pub fn open(job: &Job, this: &Assignment) -> Result<Box<dyn Work>> {
    let node = &this.node;
    let worker = node.worker().context("this node does no work")?;
    Ok(match job.driver {
        Driver::RegisterWrite => Box::new(mmio::RegisterWrite::open()?),
        Driver::Block(access) => {
            let blocks = job.blocks.context("the job has no size for its blocks")?;
            Box::new(Transfers::open(
                disk(node, Purpose::Scratch)?,
                access,
                blocks,
                job.io_end,
            )?)
        }
        Driver::RequestResponse(peer) => {
            Box::new(socket::RequestResponse::over(dial(node, peer)?)?)
        }
        Driver::Stream(peer) => {
            if peer == Peer::Tcp {
                socket::keep_window_when_idle()?;
            }
            Box::new(socket::Stream::over(dial(node, peer)?)?)
        }
        Driver::Install => {
            let installer = worker.installer.context("the stack has no packages")?;
            let [mkfs, packages] = [installer.mkfs, installer.packages].map(|id| &this.files[id]);
            Box::new(install::Install::open(
                disk(node, Purpose::Blank)?,
                mkfs,
                packages,
            )?)
        }
        Driver::SystemCall => Box::new(kernel::SystemCall::new()),
        Driver::PingPong(placement) => Box::new(PingPong::start(placement, job.fp)?),
        Driver::Messaging => Box::new(messaging::Group::start(job.fp)?),
        Driver::ForkAndExec => Box::new(kernel::ForkAndExec::new()),
        Driver::Sleep => Box::new(kernel::Sleep::new()?),
        Driver::FirstTouch => {
            let pages = job.warm_up.most_ops() + job.length.most_ops();
            Box::new(kernel::FirstTouch::map(pages)?)
        }
        Driver::FolderRead => Box::new(folder::Read::open()?),
        Driver::FolderStat => Box::new(folder::Stat::open()?),
        Driver::Command => Box::new(command::UsersCommand::new(job, &worker.env)?),
        Driver::Mixed => Box::new(mixed::Mixed {
            job: job.clone(),
            this: this.clone(),
            open,
        }),
        Driver::Application | Driver::Guest(_) => bail!("{:?} has its own windows", job.driver),
    })
}

fn disk(node: &Node, purpose: Purpose) -> Result<&Path> {
    Ok(&node
        .disk_for(purpose)
        .context("the stack has no disk for this")?
        .path)
}

fn dial(node: &Node, peer: Peer) -> Result<File> {
    match peer {
        Peer::Tcp => {
            let (_, net) = node.net().context("the stack has no network")?;
            socket::dial_tcp(net.network.gateway())
        }
        Peer::Vsock => dial_hypervisor(),
    }
}
