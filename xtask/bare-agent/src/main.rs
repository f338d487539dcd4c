//! PID 1 of the benchmarks' bare guest. It boots as the real agent does, then takes one order at a time on one
//! blocking link, with no runtime, cgroup, framing or multiplexing.

#[path = "../../../crates/agent/src/boot.rs"]
mod boot;
#[path = "../../../crates/agent/src/network.rs"]
mod network;
mod order;
mod serial;

use std::io::{Read, Write};
use std::process::Command;

use anyhow::{Result, bail, ensure};
use sandfork_protocol::serial::{BELL_PORT, DATA_PORT};
use sandfork_protocol::{SERIAL_PARAMETER, VSOCK_PORT};
use vsock::{VMADDR_CID_ANY, VsockListener};

use crate::serial::Port;

const BUFFER: usize = 256 << 10;

fn main() {
    // The engine looks for this prefix when it says why a machine ended.
    let Err(error) = run();
    eprintln!("sandfork-agent: {error:#}");
}

fn run() -> Result<!> {
    ensure!(std::process::id() == 1, "this program runs only as a guest's init");
    boot::boot()?;
    let mut buffer = vec![1; BUFFER];
    if std::env::var_os(SERIAL_PARAMETER).is_some() {
        let (mut bell, mut data) = (Port::open(BELL_PORT)?, Port::open(DATA_PORT)?);
        loop {
            bell.echo_marker()?;
            data.echo_marker()?;
            serve(&mut data, &mut buffer)?;
        }
    }
    let listener = VsockListener::bind_with_cid_port(VMADDR_CID_ANY, VSOCK_PORT)?;
    loop {
        serve(&mut listener.accept()?.0, &mut buffer)?;
    }
}

fn serve(link: &mut (impl Read + Write), buffer: &mut [u8]) -> Result<()> {
    loop {
        let mut request = [0; order::SIZE];
        link.read_exact(&mut request)?;
        let [verb, length @ ..] = request;
        let length = usize::try_from(u64::from_le_bytes(length))?;
        let mut pieces = (0..length).step_by(BUFFER).map(|done| (length - done).min(BUFFER));
        match verb {
            order::ECHO | order::HANG_UP => {}
            order::SPAWN => ensure!(Command::new("/bin/true").status()?.success(), "/bin/true failed"),
            order::SHELL => {
                link.read_exact(&mut buffer[..length])?;
                let status =
                    Command::new("/bin/sh").args(["-ec", str::from_utf8(&buffer[..length])?]).status()?;
                ensure!(status.success(), "a script failed");
            }
            order::SYNC => rustix::fs::sync(),
            order::SINK => pieces.try_for_each(|piece| link.read_exact(&mut buffer[..piece]))?,
            order::SOURCE => pieces.try_for_each(|piece| link.write_all(&buffer[..piece]))?,
            _ => bail!("unknown order {verb}"),
        }
        link.write_all(&[verb])?;
        if verb == order::HANG_UP {
            return Ok(());
        }
    }
}
