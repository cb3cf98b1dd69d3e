//! `nestvm up`, which starts the stack's keeper and waits until it is ready.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args as _;
use serde::{Deserialize, Serialize};

use crate::commands::{start, surroundings};
use crate::named::{Home, Name};
use crate::{arguments, progress};

#[derive(clap::Args)]
pub struct Args {
    /// What to call it
    pub name: Name,
    #[command(flatten)]
    pub start: start::Args,
}

/// What a keeper reads on its standard input. Other users could read its arguments.
#[derive(Default, Serialize, Deserialize)]
pub struct Order {
    /// The words after `up` that describe the stack.
    pub lasting: Vec<String>,
    /// Those for this start alone.
    passing: Vec<String>,
    /// Whether the lasting ones are those of the stack's record.
    pub is_again: bool,
}

impl Order {
    fn given() -> Result<Self> {
        let mut order = Self::default();
        for word in &arguments::given()[2..] {
            let word = word.to_str().ok_or_else(|| {
                anyhow!(
                    "{} is not UTF-8, and cannot be recorded; rename it",
                    word.display()
                )
            })?;
            let option = word.split('=').next().unwrap_or_default();
            let is_passing = ["-q", "--quiet", "--timeout"].contains(&option)
                || order.passing.last().is_some_and(|last| last == "--timeout");
            match is_passing {
                true => order.passing.push(word.into()),
                false => order.lasting.push(word.into()),
            }
        }
        Ok(order)
    }

    pub fn parse(&self) -> Result<clap::ArgMatches, clap::Error> {
        let command = Args::augment_args(clap::Command::new("nestvm up")).no_binary_name(true);
        command.try_get_matches_from(self.lasting.iter().chain(&self.passing))
    }
}

/// Until the stack is ready, the keeper shares this command's terminal and standard error.
pub fn execute(args: &Args) -> Result<u8> {
    let mut keeper = Command::new("/proc/self/exe");
    let mut order = Order::given()?;
    let home = Home::of(&args.name)?;
    match home.record()? {
        Some(record) if order.lasting.len() == 1 => {
            ensure!(
                record.directory.is_dir(),
                "{} was started in {}, which has gone; give its options again",
                args.name,
                record.directory.display()
            );
            keeper.current_dir(record.directory);
            (order.lasting, order.is_again) = (record.arguments, true);
        }
        Some(record) if record.arguments != order.lasting && home.keeper().is_none() => {
            say_replaced(record.arguments);
        }
        _ => {}
    }
    keeper.arg0("nestvm").args(["keep", &args.name.to_string()]);
    let keeper = keeper.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut keeper = keeper.context("cannot start the stack's keeper")?;
    let is_ordered =
        (keeper.stdin.take()).is_some_and(|it| serde_json::to_writer(it, &order).is_ok());
    if is_ordered && (keeper.stdout.take()).is_some_and(|mut it| it.read_exact(&mut [0]).is_ok()) {
        return Ok(0);
    }
    // It has said why.
    let status = keeper.wait()?;
    let code = status.code().and_then(|code| code.try_into().ok());
    code.with_context(|| format!("the stack's keeper ended with {status}"))
}

fn say_replaced(lasting: Vec<String>) {
    let earlier = Order {
        lasting,
        ..Default::default()
    };
    // In words that cannot be read, nothing tells which are secret.
    if let Ok(matches) = earlier.parse() {
        let variables: Vec<&OsStr> = surroundings::with_values(&matches);
        let words = arguments::quoted(&earlier.lasting, &variables);
        progress::say(format_args!("these options replace those of `up {words}`"));
    }
}
