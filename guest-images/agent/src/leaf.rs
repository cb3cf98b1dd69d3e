//! The deepest level, which does the work.

use std::io;

use anyhow::{Context, Result, bail};
use nestvm_protocol::{ChunkReader, CopyTarget, Receiver, Request, archive};

use crate::uplink::Uplink;
use crate::{command, measure};

pub fn serve(mut uplink: Uplink) -> Result<()> {
    while let Some(request) = uplink.requests.receive()? {
        match request {
            Request::CopyIn(target) => copy_in(&target, &mut uplink.requests)
                .with_context(|| format!("cannot copy to {}", target.path.display()))?,
            Request::Run(run) => return command::run(&run, uplink),
            Request::Measure(jobs) => {
                for job in &jobs {
                    measure::run(job, &mut uplink)?;
                }
            }
            other => bail!("unexpected request {other:?}"),
        }
    }
    std::process::exit(0)
}

fn copy_in(target: &CopyTarget, requests: &mut Receiver<Request>) -> io::Result<()> {
    let chunks = ChunkReader::new(|| match requests.receive()? {
        Some(Request::Chunk(chunk)) => Ok(chunk),
        _ => Err(io::Error::other("the copy was cut short")),
    });
    archive::unpack(chunks, &archive::resolve(target)?)
}
