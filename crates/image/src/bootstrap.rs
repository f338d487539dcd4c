//! Runs mmdebstrap, which makes a tar of a Debian system, with or without root.

use std::collections::VecDeque;
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{env, mem, panic, thread};

use anyhow::{Context, Result, bail};
use rustix::thread::{CapabilitySet, capabilities};

use crate::prepare::fingerprint;
use crate::scratch::Scratch;
use crate::{Progress, tools};

const SUITE: &str = "trixie";
/// Raise it when the same recipe should be built again, as after a fix to the EROFS writer.
const REVISION: u32 = 1;
const MIRROR_VARIABLE: &str = "SANDFORK_DEBIAN_MIRROR";
const TAIL_LINES: usize = 20;

/// Debian 13's archive, security and release keys, as in its `debian-archive-keyring` package. A host's
/// own copy of that package may predate them.
const KEYS: &[u8] = include_bytes!("../recipes/debian-13-keys.gpg");

/// mmdebstrap may tie the sources to the host's keyring, which would override [`KEYS`].
const UNTIE_SOURCES: &str = r#"sed -i 's/ \[signed-by=[^]]*\]//' "$1/etc/apt/sources.list""#;

/// How mmdebstrap announces its slow steps, and what we call them.
const STEPS: [(&str, &str); 6] = [
    ("I: running apt-get update", "reading Debian's package lists"),
    ("I: downloading packages", "downloading packages"),
    ("I: extracting archives", "unpacking packages"),
    ("I: installing essential packages", "installing the base system"),
    ("I: installing remaining packages", "installing the remaining packages"),
    ("I: creating tarball", "writing the files"),
];

pub(crate) struct Recipe {
    /// Labels its progress.
    pub name: &'static str,
    pub variant: &'static str,
    /// Separated by commas.
    pub packages: &'static str,
    /// The stage of mmdebstrap after which `script` runs, inside the new system.
    pub hook: &'static str,
    pub script: &'static str,
}

impl Recipe {
    /// Changes when the recipe does. The mirror is no part of it.
    pub fn fingerprint(&self) -> String {
        let Self { name: _, variant, packages, hook, script } = self;
        fingerprint(format!("{REVISION} {SUITE} {variant} {packages} {hook} {script}").as_bytes())
    }

    /// Builds the system and streams its tar to `consume`, whose result counts only if the build succeeds.
    pub fn run<T>(&self, progress: Progress, consume: impl FnOnce(&mut dyn Read) -> Result<T>) -> Result<T> {
        tools::bootstrap_tools().try_for_each(|tool| tool.map(drop))?;
        let mmdebstrap = tools::mmdebstrap()?;
        let scratch = Scratch::new(&mmdebstrap)?;
        // A file and not a pipe, so that mmdebstrap can still write as it cleans up after our death.
        let log_path = scratch.path().join("log");
        let mut command = self.command(&mmdebstrap, scratch.path())?;
        command.stderr(File::create(&log_path).context("cannot create mmdebstrap's log")?);
        let log = File::open(&log_path).context("cannot open mmdebstrap's log")?;
        let mut child = command.spawn().context("cannot run mmdebstrap")?;
        let lifeline = child.stdin.take();
        let mut tar = BufReader::with_capacity(1 << 16, child.stdout.take().expect("stdout is piped"));

        let (consumed, tar_ended, status, tail) = thread::scope(|scope| {
            let (running, stopped) = mpsc::channel();
            let follower = scope.spawn(move || self.follow(log, &stopped, progress));
            let mut lifeline = lifeline;
            let consumed = consume(&mut tar);
            let tar_ended = consumed.is_ok() || tar.fill_buf().is_ok_and(<[u8]>::is_empty);
            if !tar_ended {
                lifeline.take();
            }
            let status = io::copy(&mut tar, &mut io::sink()).and_then(|_| child.wait());
            drop(running);
            let tail = follower.join().unwrap_or_else(|panic| panic::resume_unwind(panic));
            (consumed, tar_ended, status, tail)
        });
        let status = status.context("cannot wait for mmdebstrap")?;
        // Whichever side failed first made the other fail too.
        if tar_ended && !status.success() {
            bail!("mmdebstrap failed ({status}). The end of its output:\n{}", tail.trim_end());
        }
        consumed
    }

    fn command(&self, mmdebstrap: &Path, scratch: &Path) -> Result<Command> {
        // apt warns about keys that are not in a directory, and old mmdebstraps stop at any warning.
        let keys = scratch.join("keys");
        write_keys(&keys).with_context(|| format!("cannot write {}", keys.display()))?;
        let proxies = env::vars_os()
            .filter(|(name, _)| name.as_encoded_bytes().to_ascii_lowercase().ends_with(b"_proxy"));
        let mut command = Command::new("/bin/sh");
        command
            .args(["-c", include_str!("../recipes/supervise.sh"), "supervise"])
            .arg(mmdebstrap)
            .args(["--mode", mode()?, "--variant", self.variant, "--include", self.packages])
            .args(["--architectures=amd64", "--format=tar", "--dpkgopt=force-unsafe-io"])
            .args(["--skip=check/signed-by", "--setup-hook", UNTIE_SOURCES, "--keyring"])
            .arg(keys)
            .arg(format!(r#"--{}-hook=chroot "$1" /bin/sh -c "$RECIPE_SCRIPT""#, self.hook))
            .args(["--", SUITE, "-"])
            .args(env::var_os(MIRROR_VARIABLE).filter(|mirror| !mirror.is_empty()))
            .env_clear()
            .envs(proxies)
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
            .env("TMPDIR", scratch)
            .env("RECIPE_SCRIPT", self.script)
            .current_dir("/")
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        Ok(command)
    }

    /// Reports the steps in the log until `stopped` disconnects, and returns the log's last lines.
    fn follow(&self, log: File, stopped: &Receiver<!>, progress: Progress) -> String {
        let (mut log, mut line, mut tail) = (BufReader::new(log), Vec::new(), VecDeque::new());
        loop {
            let last_look =
                stopped.recv_timeout(Duration::from_millis(100)) == Err(RecvTimeoutError::Disconnected);
            while log.read_until(b'\n', &mut line).is_ok() && line.ends_with(b"\n") {
                let line = String::from_utf8_lossy_owned(mem::take(&mut line));
                if let Some((_, step)) = STEPS.iter().find(|(start, _)| line.starts_with(start)) {
                    progress(&format!("{}: {step}", self.name));
                }
                tail.push_back(line);
                tail.retain_back(TAIL_LINES);
            }
            if last_look {
                return tail.into_iter().collect();
            }
        }
    }
}

fn write_keys(dir: &Path) -> io::Result<()> {
    let file = dir.join("debian.gpg");
    fs::create_dir(dir)?;
    fs::write(&file, KEYS)?;
    fs::set_permissions(dir, Permissions::from_mode(0o755))?;
    fs::set_permissions(file, Permissions::from_mode(0o644))
}

/// Unshare mode keeps the build's mounts off the host. Root in a container may use neither it nor mounts.
fn mode() -> Result<&'static str> {
    let held = capabilities(None).context("cannot read this process's capabilities")?.effective;
    let confined_root = rustix::process::geteuid().is_root() && !held.contains(CapabilitySet::SYS_ADMIN);
    Ok(if confined_root { "root" } else { "unshare" })
}
