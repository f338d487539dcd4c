//! Buckets, mounted by the image's own rclone.
//!
//! A mount is a background process, and has that process's id. Its arguments and the guest's table of mounts are the
//! only record of it, so it follows every snapshot, fork and rollback. The keys are only in its environment.

use std::path::Path;
use std::time::Duration;

use sandfork_api::{Code, CreateMount, Exec, Mount, Process, Result};

use crate::locks::Kind;
use crate::{Core, FileChange, Guest, LogEvent, ProcessEvent, new_id, validate};

const RCLONE: &str = "rclone";
const REMOTE: &str = ":s3:";
/// Starts the name under which the guest's kernel lists a mount.
const DEVICE: &str = "sandfork-";
const NOT_FOUND: i32 = 127;
const SIGKILL: i32 = 9;
const MAX_FIELD_BYTES: usize = 4096;
const MAX_COMPLAINT_CHARS: usize = 500;
/// For rclone to start, and to finish its uploads at the end.
const PATIENCE: Duration = Duration::from_mins(2);
const POLL: Duration = Duration::from_millis(100);

impl Core {
    pub async fn mount(&self, key: &str, request: CreateMount) -> Result<Mount> {
        let sandbox = self.0.registry.find(key)?.id.clone();
        check(&request)?;
        self.in_turn(sandbox, async move |guest| {
            let path = Path::new(&request.mount_path);
            if let Some(taken) = list(&guest).await?.iter().find(|mount| Path::new(&mount.mount_path) == path)
            {
                return Err(Code::Conflict.because(format!("{} is already mounted", taken.mount_path)));
            }
            probe(&guest, &request).await?;
            guest.change(FileChange::Mkdir { path: request.mount_path.clone(), parents: true }).await?;
            start(&guest, &request).await
        })
        .await
    }

    /// Oldest first.
    pub async fn mounts(&self, key: &str) -> Result<Vec<Mount>> {
        list(&self.guest(key).await?).await
    }

    /// Waits for what is still being uploaded. A mount that is in use is detached, and serves its users until
    /// they leave.
    pub async fn unmount(&self, key: &str, id: &str) -> Result<()> {
        let (sandbox, id) = (self.0.registry.find(key)?.id.clone(), id.to_owned());
        self.in_turn(sandbox, async move |guest| {
            let mount = list(&guest).await?.into_iter().find(|mount| mount.id == id);
            let mount =
                mount.ok_or_else(|| Code::MountNotFound.because(format!("mount not found: {id:.300}")))?;
            if fusermount(&guest, "-u", &mount.mount_path).await? {
                if tokio::time::timeout(PATIENCE, last_words(&guest, &id)).await.is_err() {
                    tracing::warn!(mount = id, "an unmounted bucket is still being uploaded to");
                }
            } else if !fusermount(&guest, "-uz", &mount.mount_path).await? {
                tracing::warn!(mount = id, "the guest could not unmount a bucket");
            }
            Ok(())
        })
        .await
    }

    /// One change at a time to a sandbox's mounts. It outlives its caller, but does not hold up a shutdown.
    async fn in_turn<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        sandbox: String,
        change: impl FnOnce(Guest) -> F + Send + 'static,
    ) -> Result<T> {
        let core = self.clone();
        let changed = tokio::spawn(async move {
            let _turn = core.0.locks.lock(Kind::Mounts, &sandbox).await;
            change(core.guest(&sandbox).await?).await
        });
        changed.await.map_err(|error| Code::Internal.because(error.to_string()))?
    }
}

fn check(request: &CreateMount) -> Result<()> {
    let CreateMount { bucket, endpoint, access_key, secret_key, mount_path, read_only: _ } = request;
    for (field, text) in [
        ("bucket", bucket),
        ("endpoint", endpoint),
        ("access_key", access_key),
        ("secret_key", secret_key),
        ("mount_path", mount_path),
    ] {
        if text.is_empty() || text.len() > MAX_FIELD_BYTES || text.contains(char::is_control) {
            return validate::invalid(format!(
                "{field} must be 1 to {MAX_FIELD_BYTES} bytes, without control characters"
            ));
        }
    }
    if !mount_path.starts_with('/') {
        return validate::invalid(format!("mount_path must be absolute, not {mount_path:?}"));
    }
    match endpoint.split_once("://") {
        // Whatever is in it gets listed.
        Some(("http" | "https", rest)) if !rest.contains('@') => Ok(()),
        _ => {
            validate::invalid("endpoint must be an http:// or https:// URL without credentials in it".into())
        }
    }
}

fn as_root(command: &str, args: Vec<String>) -> Exec {
    Exec {
        command: command.into(),
        args: Some(args),
        user: Some("0".into()),
        cwd: Some("/".into()),
        ..Exec::default()
    }
}

fn rclone(request: &CreateMount, args: &[&str]) -> Exec {
    let endpoint = format!("--s3-endpoint={}", request.endpoint);
    let fixed = [&endpoint, "--s3-provider=Other", "--s3-no-check-bucket", "--config=/dev/null"];
    let env = [
        ("RCLONE_S3_ACCESS_KEY_ID", &request.access_key),
        ("RCLONE_S3_SECRET_ACCESS_KEY", &request.secret_key),
    ];
    Exec {
        env: Some(env.map(|(name, value)| (name.into(), value.clone())).into()),
        ..as_root(RCLONE, args.iter().chain(&fixed).map(|&arg| arg.into()).collect())
    }
}

/// A server's error may quote a key.
fn failure(request: &CreateMount, output: &str) -> sandfork_api::Error {
    let output =
        output.replace(&request.secret_key, "[secret_key]").replace(&request.access_key, "[access_key]");
    // Each of rclone's messages begins with the date, and may go on for several lines.
    let mut lines: Vec<_> = output.lines().map(str::trim).collect();
    let last = lines.iter().rposition(|line| line.starts_with("20")).unwrap_or(0);
    let why = lines.split_off(last).join(" ");
    Code::GuestError
        .because(format!("cannot mount {}: rclone said {why:.MAX_COMPLAINT_CHARS$?}", request.bucket))
}

/// rclone mounts without asking the server anything. Listing a prefix that nothing has is quick in any bucket.
async fn probe(guest: &Guest, request: &CreateMount) -> Result<()> {
    let nothing = format!("{REMOTE}{}/{}/", request.bucket, new_id());
    let args = ["lsf", &nothing, "--retries=1", "--low-level-retries=1", "--contimeout=15s", "--timeout=30s"];
    let output =
        guest.exec(Exec { timeout_secs: Some(PATIENCE.as_secs()), ..rclone(request, &args) }).await?;
    match output.exit.exit_code {
        0 => Ok(()),
        NOT_FOUND => Err(Code::GuestError
            .because("mounting a bucket needs rclone and fuse3, and this sandbox has no rclone")),
        _ if output.exit.timed_out => {
            Err(Code::GuestError.because(format!("{} did not answer", request.endpoint)))
        }
        _ => Err(failure(request, &output.stderr)),
    }
}

async fn start(guest: &Guest, request: &CreateMount) -> Result<Mount> {
    let (remote, device) = (format!("{REMOTE}{}", request.bucket), format!("--devname={DEVICE}{}", new_id()));
    let read_only = format!("--read-only={}", request.read_only.unwrap_or_default());
    // Without the cache a file can only be written from start to end. Its upload starts as it is closed.
    let cache = ["--vfs-cache-mode=writes", "--vfs-write-back=0s", "--dir-cache-time=10s"];
    let args =
        [&["mount", &remote, &request.mount_path, &device, &read_only, "--allow-other"][..], &cache].concat();
    let id = guest.start(rclone(request, &args)).await?;
    let mounted = async {
        loop {
            tokio::time::sleep(POLL).await;
            if let Some(mount) = list(guest).await?.into_iter().find(|mount| mount.id == id) {
                return Ok(mount);
            }
        }
    };
    tokio::select! {
        mounted = mounted => mounted,
        output = last_words(guest, &id) => Err(failure(request, &output?)),
        () = tokio::time::sleep(PATIENCE) => {
            guest.signal(&id, SIGKILL).await?;
            Err(Code::GuestError.because(format!("rclone did not mount {} in time", request.bucket)))
        }
    }
}

/// Waits for the process to exit, and returns the end of its output.
async fn last_words(guest: &Guest, id: &str) -> Result<String> {
    let (mut log, mut output) = (guest.follow(id, 0).await?, Vec::new());
    loop {
        match log.next().await? {
            LogEvent::Process(ProcessEvent::Exit(_)) => return Ok(String::from_utf8_lossy_owned(output)),
            LogEvent::Process(ProcessEvent::Stdout(data) | ProcessEvent::Stderr(data)) => {
                output.drain(..output.len().saturating_sub(4 * MAX_FIELD_BYTES));
                output.extend_from_slice(&data);
            }
            LogEvent::Skipped(_) => {}
        }
    }
}

async fn list(guest: &Guest) -> Result<Vec<Mount>> {
    let table = String::from_utf8_lossy_owned(guest.read_file("/proc/self/mounts".into()).await?);
    let devices: std::collections::HashSet<_> =
        table.lines().filter_map(|line| line.split(' ').next()).collect();
    let mount = |process: Process| {
        let flag = |name: &str| process.args.iter().find_map(|arg| arg.strip_prefix(name));
        let [_, remote, mount_path, ..] = &process.args[..] else { return None };
        flag("--devname=").filter(|device| device.starts_with(DEVICE) && devices.contains(device))?;
        Some(Mount {
            bucket: remote.strip_prefix(REMOTE)?.into(),
            endpoint: flag("--s3-endpoint=")?.into(),
            mount_path: mount_path.clone(),
            read_only: flag("--read-only=")? == "true",
            id: process.id.clone(),
        })
    };
    Ok(guest.processes(false).await?.into_iter().filter_map(mount).collect())
}

/// Whether it succeeded. rclone mounts through one of these two programs, depending on its age.
async fn fusermount(guest: &Guest, flags: &str, path: &str) -> Result<bool> {
    for program in ["fusermount3", "fusermount"] {
        let exec = as_root(program, vec![flags.into(), path.into()]);
        match guest.exec(Exec { timeout_secs: Some(PATIENCE.as_secs()), ..exec }).await?.exit.exit_code {
            NOT_FOUND => {}
            code => return Ok(code == 0),
        }
    }
    Ok(false)
}
