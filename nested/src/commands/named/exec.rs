//! `nestvm exec`

use anyhow::Result;
use nestvm_protocol::{Event, Run};

use crate::commands::{command, surroundings};
use crate::named::{Name, Session};
use crate::stack::Conversation;
use crate::stack::values::{Depth, Timeout};
use crate::stop;

#[derive(clap::Args)]
pub struct Args {
    /// The stack
    name: Name,
    /// Where to run it; 0 is the host [default: the deepest]
    #[arg(long, value_name = "N")]
    level: Option<Depth>,
    /// End a command that has not finished after this long
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<Timeout>,
    #[command(flatten)]
    surroundings: surroundings::Args,
    #[command(flatten)]
    command: command::Args,
}

/// Returns the command's exit status.
pub fn execute(args: &Args) -> Result<u8> {
    let run = Run {
        surroundings: args.surroundings.read()?,
        ..args.command.run()?
    };
    let mut session = Session::open(&args.name, args.level)?;
    session.limit_to(args.timeout);
    stop::catch_signals()?;
    let exit = command::converse(&mut session, run)?;
    let status = exit.status;
    exit.conclude(session.expect(&Event::Finished), &session)?;
    Ok(status)
}
