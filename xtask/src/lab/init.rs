//! PID 1 of the lab. An error here ends it, which panics the kernel and so stops the machine.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, WaitOptions, getpid, wait};
use rustix::time::{ClockId, clock_settime};

use super::system;
use super::wire::{self, Job, PORT_NAME, Report};

/// Sets the machine up, runs the host's job, and waits to be switched off.
pub fn init() -> Result<!> {
    ensure!(getpid().is_init(), "only the lab's kernel runs this task");
    system::mount_kernel_views()?;
    let mut port = open_port().context("cannot open the port to the host")?;
    wire::send(&mut port, &Report::WantsJob)?;
    let job: Job = wire::receive(&mut port)?;
    system::set_up(&job)?;
    // The emulated hardware clock has whole seconds only.
    wire::send(&mut port, &Report::WantsTime)?;
    let now = wire::receive::<SystemTime>(&mut port)?.duration_since(UNIX_EPOCH)?;
    clock_settime(ClockId::Realtime, now.try_into()?).context("cannot set the clock")?;

    let code = match spawn(&job) {
        Ok(child) => supervise(child, &port)?,
        Err(error) => {
            let message = format!("lab: cannot run {}: {error}\n", job.command[0].display());
            wire::send(&mut port, &Report::Stderr(message.into()))?;
            if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
        }
    };
    wire::send(&mut port, &Report::Exited(code))?;
    loop {
        thread::park();
    }
}

/// The port gets its name a moment after the driver starts. The host's deadline bounds the wait.
fn open_port() -> io::Result<File> {
    loop {
        for entry in fs::read_dir("/sys/class/virtio-ports")? {
            let entry = entry?;
            if fs::read_to_string(entry.path().join("name")).is_ok_and(|name| name.trim() == PORT_NAME) {
                return File::options()
                    .read(true)
                    .write(true)
                    .open(Path::new("/dev").join(entry.file_name()));
            }
        }
        thread::sleep(Duration::from_millis(10));
    }
}

fn spawn(job: &Job) -> io::Result<Child> {
    Command::new(&job.command[0])
        .args(&job.command[1..])
        .env_clear()
        .envs(job.environment.iter().cloned())
        .current_dir(&job.directory)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
}

/// Relays the child's output and reaps orphans until it ends. Returns its exit code, as a shell would.
fn supervise(mut child: Child, port: &File) -> Result<u8> {
    let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).expect("both are piped");
    let port = Mutex::new(port);
    thread::scope(|scope| {
        scope.spawn(|| relay(stdout, Report::Stdout, &port));
        scope.spawn(|| relay(stderr, Report::Stderr, &port));
        let status = loop {
            match wait(WaitOptions::empty())? {
                Some((pid, status)) if pid == Pid::from_child(&child) => break status,
                _ => {}
            }
        };
        // What it left running would hold the pipes open. From PID 1, this reaches every other process.
        // SAFETY: kill takes no pointers.
        unsafe { libc::kill(-1, libc::SIGKILL) };
        let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
        Ok(u8::try_from(code.context("the command neither exited nor was killed")?)?)
    })
}

fn relay(mut output: impl Read, report: fn(Vec<u8>) -> Report, port: &Mutex<&File>) -> Result<()> {
    let mut buffer = vec![0; 1 << 16];
    while let length @ 1.. = output.read(&mut buffer)? {
        let mut port = port.lock().expect("no holder panics");
        wire::send(&mut *port, &report(buffer[..length].to_vec()))?;
    }
    Ok(())
}
