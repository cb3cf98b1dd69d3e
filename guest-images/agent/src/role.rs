//! Takes this level's node, and carries out its role.

use std::path::Path;

use anyhow::{Result, bail};
use nestvm_protocol::{End, Event, Receiver, Request, Role, adapt};

use crate::link::{Assignment, Uplink};
use crate::vm::ThisLevel;
use crate::{check, relay};

pub fn serve(uplink: Uplink, directory: &Path) -> Result<()> {
    let Uplink {
        mut requests,
        events,
    } = uplink;
    let Some(Request::Start(node, files)) = requests.receive()? else {
        bail!("no plan arrived");
    };
    // Each guest takes up to nine descriptors.
    if node.guests.len() > 1 {
        nestvm_os::raise_open_file_limit()?;
    }
    let kernel = nix::sys::utsname::uname()?;
    let kernel = kernel.release().to_string_lossy().into_owned();
    let assignment = Assignment {
        node: *node,
        files,
        directory: directory.into(),
        events: events.clone(),
    };
    let node = assignment.node.id;
    events.send(&Event::Up {
        node,
        kernel: kernel.clone(),
    })?;

    if let Err(error) = carry_out(assignment, &kernel, requests) {
        let end = End::Failed(format!("{error:#}"));
        events.send(&Event::Ended { node, end })?;
    }
    // Leaving would power the level off with its last words unsent. nestvm ends the stack.
    loop {
        std::thread::park();
    }
}

fn carry_out(mut this: Assignment, release: &str, requests: Receiver<Request>) -> Result<()> {
    let (node, files) = (this.node.id, &this.files);
    for guest in adapt(&mut this.node, &ThisLevel { release, files })? {
        this.events.send(&Event::SveWithheld { node, guest })?;
    }
    match &this.node.role {
        Role::Forward => relay::forward(&this, requests),
        Role::Work(worker) => relay::work(&this, worker, requests),
        Role::TimeGuest => relay::time_guest(&this, requests),
        Role::WarmUp => relay::warm_up(&this),
        Role::Check(plan) => check::serve(&this, plan, requests),
    }
}
