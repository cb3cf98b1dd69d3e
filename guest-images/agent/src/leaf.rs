//! The deepest level, which does the work.

use std::{io, mem};

use anyhow::{Context, Result, bail};
use nestvm_protocol::{End, Event, Plan, Request, Root, Workload, flush_disks};

use crate::command::Ending;
use crate::furnish::{self, furnish};
use crate::incidents::Incidents;
use crate::shares::writable::Writable;
use crate::shutdown::{self, Claim};
use crate::steward::Steward;
use crate::uplink::Uplink;
use crate::{check, command, disk_init, disks, image, init, measure, network, profile, shares};

pub fn serve(plan: &Plan, mut uplink: Uplink) -> Result<()> {
    let attachments = &plan.attachments;
    let incidents = (!attachments.disks.is_empty())
        .then(|| Incidents::watch(plan, &uplink.events))
        .transpose()
        .context("cannot watch the kernel's log for lost writes; it needs CONFIG_PRINTK=y")?;
    let surroundings = &attachments.resources.surroundings;
    if attachments.is_attended {
        let steward = Steward::new(plan.level, &uplink.events, surroundings.clone());
        uplink.requests = steward.filter(uplink.requests)?;
    }
    let has_own_init = attachments.root == Some(Root::Init);
    let shares = take_up(plan)?;
    // Waits until the host has all that was written, and otherwise gives the loss.
    let conclude = || {
        let shares = shares.flush();
        disks::freeze_all(&attachments.disks);
        let disks = flush_disks(&attachments.disks).map_err(End::LostWrite);
        incidents.iter().try_for_each(Incidents::catch_up)?;
        let level = plan.level;
        io::Result::Ok(
            shares
                .and(disks)
                .err()
                .map(|end| Event::Ended { level, end }),
        )
    };
    let mut owes_symbols = attachments.resources.profiles;
    // This guest is only the warm-up of those that are profiled.
    if attachments.resources.boots && mem::take(&mut owes_symbols) {
        profile::send_symbols(plan.level, &uplink.events)?;
    }
    while let Some(request) = uplink.requests.receive()? {
        match request {
            Request::CopyIn(target) => command::copy_in(&target, &mut uplink.requests)?,
            Request::StayUp => {
                furnish(furnish::HOST_NAME);
                if has_own_init {
                    disk_init::finish_starting();
                }
                uplink.events.send(&Event::Ready)?;
            }
            Request::GoDown => {
                if has_own_init {
                    disk_init::power_off(attachments.power_off_grace());
                } else if init::owns_level() {
                    shutdown::end_programs(shutdown::GOING_DOWN);
                }
                return Ok(uplink
                    .events
                    .send(&conclude()?.unwrap_or(Event::Finished))?);
            }
            Request::Run(run) => {
                furnish(furnish::HOST_NAME);
                let (events, has_copies) = (uplink.events.clone(), !run.copy_out.is_empty());
                let claim = (init::owns_level() && !has_own_init)
                    .then(Claim::take)
                    .transpose()?;
                let exit = command::run(run, surroundings, uplink, Ending::WithStack(claim))?;
                // First, so that the copies can be interrupted at no cost.
                let mut loss = conclude()?;
                if has_copies {
                    disks::thaw_all(&attachments.disks);
                }
                exit.report(&events)?;
                if has_copies && loss.is_none() {
                    loss = conclude()?;
                }
                return Ok(events.send(&loss.unwrap_or(Event::Finished))?);
            }
            Request::Measure(jobs) => {
                for job in &jobs {
                    if job.workload == Workload::Command {
                        furnish(furnish::HOST_NAME);
                    }
                    let measured = measure::run(job, &attachments.resources, &mut uplink);
                    shutdown::await_ending_programs();
                    if mem::take(&mut owes_symbols) {
                        profile::send_symbols(plan.level, &uplink.events)?;
                    }
                    // Even if it failed, it may have written to the user's disks. Its stack
                    // measures nothing more.
                    if job.workload == Workload::Command
                        && let Some(loss) = conclude()?
                    {
                        uplink.events.send(&loss)?;
                    } else {
                        let mut measurement = measured?;
                        if attachments.resources.watch_memory {
                            check::examine_kernel(&mut measurement)?;
                        }
                        uplink
                            .events
                            .send(&Event::Measured(Box::new(measurement)))?;
                    }
                }
            }
            other => bail!("unexpected request {other:?}"),
        }
    }
    std::process::exit(0)
}

fn take_up(plan: &Plan) -> Result<Writable> {
    let attachments = &plan.attachments;
    if init::owns_level() {
        network::raise_loopback()?;
    }
    if let Some(network) = attachments.network.or(attachments.resources.network) {
        network::join(network)?;
    }
    match (attachments.image, &attachments.disks[..]) {
        (Some(place), disks) => {
            image::enter(&disks[place], &disks[place + 1], attachments.network)?
        }
        (None, [disk, ..]) if attachments.root.is_some() => disks::enter_root(disk)?,
        _ => {}
    }
    let shares = shares::mount::mount_all(plan.level, &attachments.shares)?;
    if attachments.root == Some(Root::Init) {
        attachments
            .image
            .map_or(Ok(()), |_| image::prepare_init())?;
        disk_init::start()?;
    }
    Ok(shares)
}
