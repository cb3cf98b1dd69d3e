//! A node's running guests, and the way down to them.

use std::process::{self, ChildStdin};
use std::sync::Arc;
use std::{io, thread};

use anyhow::Result;
use nestvm_protocol::{End, Event, Guest, Node, NodeId, Receiver, Request, Role, Sender};

use super::local::LocalRequests;
use super::peers::Peers;
use super::servers;
use super::upward::{News, Upward};
use crate::link::Assignment;
use crate::vm::{Counters, Switchboard, Vm};

/// A guest whose events a thread of its own carries up.
pub struct Hosted {
    pub node: Node,
    /// Of its VMM. `None` if it has ended before its agent came up.
    pub pid: Option<u32>,
    pub board: Switchboard,
    pub counters: Counters,
    keyboard: Option<ChildStdin>,
    down: Sender<Request>,
}

/// In the order of the plan.
pub struct Guests(pub Vec<Hosted>);

/// The role of a node that only relays.
pub fn forward(this: &Assignment, mut requests: Receiver<Request>) -> Result<()> {
    let events = this.events.clone();
    let mut guests = Guests::boot(this, move |node, news| match news {
        News::Event(event) => events.send(&event),
        News::Closed => Ok(()),
        News::Gone(end) => events.send(&Event::Ended { node, end }),
    })?;
    let mut local = LocalRequests::new(this, Default::default());
    if let Some(first) = guests.0.first_mut() {
        local.attach_guest(first.keyboard.take(), first.counters.clone());
    }
    while let Ok(Some(request)) = requests.receive() {
        (local.handle(request).iter()).for_each(|request| guests.send(request));
    }
    // Nobody is left to work for. The VMMs die with this process.
    process::exit(0)
}

impl Guests {
    /// Starts each in turn. They die with the calling thread. `tell` gets all that comes up.
    pub fn boot(
        this: &Assignment,
        tell: impl Fn(NodeId, News) -> io::Result<()> + Clone + Send + 'static,
    ) -> Result<Self> {
        let peers = Arc::new(Peers::new(this.node.guests.len()));
        let boot = |guest| Hosted::boot(this, guest, peers.clone(), tell.clone());
        this.node
            .guests
            .iter()
            .map(boot)
            .collect::<Result<_>>()
            .map(Self)
    }

    pub fn send(&self, request: &Request) {
        for (place, guest) in self.0.iter().enumerate() {
            let is_for_it = match request {
                Request::ToNode(node, _) => guest.node.contains(*node),
                Request::Clock { .. } => true,
                Request::Resume if matches!(guest.node.role, Role::Check(_)) => true,
                _ => place == 0 || guest.node.worker().is_some(),
            };
            if is_for_it {
                // A guest that has gone is reported by the other direction.
                let _ = guest.down.send(request);
            }
        }
    }
}

impl Hosted {
    fn boot(
        this: &Assignment,
        guest: &Guest,
        peers: Arc<Peers>,
        tell: impl Fn(NodeId, News) -> io::Result<()> + Send + 'static,
    ) -> Result<Self> {
        let (mut vm, link) = Vm::boot(this, guest)?;
        vm.prepared().free_initrd()?;
        let (down, mut up) = (Sender::new(link.try_clone()?), Receiver::new(link));
        let (first, mut board) = (up.receive()?, Switchboard::default());
        if first.is_some() {
            board = announce(this, Switchboard::of_vm(vm.pid(), guest))?;
            (guest.switches.iter()).try_for_each(|switches| board.set(switches))?;
            vm.connect_devices(&this.node)?;
            servers::start(vm.prepared())?;
        }
        let hosted = Self {
            node: guest.node.clone(),
            pid: first.as_ref().map(|_| vm.pid()),
            board: board.clone(),
            counters: vm.counters(),
            keyboard: vm.take_keyboard(),
            down: down.clone(),
        };
        peers.join(down.clone());
        let upward = Upward::new(this, vm, board, down, peers);
        let (node, events) = (this.node.id, this.events.clone());
        thread::spawn(move || {
            upward.run(first, up, tell).or_else(|error| {
                let end = End::Failed(format!("{error:#}"));
                events.send(&Event::Ended { node, end })
            })
        });
        Ok(hosted)
    }
}

/// Tells nestvm which switches this node has, or why it has none.
pub fn announce(this: &Assignment, board: Result<Switchboard>) -> Result<Switchboard> {
    let node = this.node.id;
    let switches = (board.as_ref().map(Switchboard::names)).map_err(ToString::to_string);
    this.events.send(&Event::Switchable { node, switches })?;
    Ok(board.unwrap_or_default())
}
