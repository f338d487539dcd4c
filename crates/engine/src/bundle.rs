//! A private copy of an engine with its libraries and firmware.
//!
//! It is all of the host that a jail shows, and it lets a snapshot load after the host's package has moved on.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Its name inside the jail.
pub(crate) const NAME: &str = "engine";
const PROGRAM: &str = "vmm";
/// The dynamic loader, under the name by which `ps` shows the process.
const LOADER: &str = "sandfork-vmm";
const VERSION: &str = "version";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Bundle {
    pub directory: PathBuf,
}

pub(crate) fn output(program: impl AsRef<std::ffi::OsStr>, arguments: &[&std::ffi::OsStr]) -> Result<String> {
    let mut command = Command::new(&program);
    let output =
        command.args(arguments).output().with_context(|| format!("run {}", program.as_ref().display()))?;
    Ok(String::from_utf8_lossy_owned(output.stdout))
}

/// The first word of `--version` that starts with a digit, after an optional `v`.
pub(crate) fn version_of(program: &Path) -> Result<String> {
    let text = output(program, &["--version".as_ref()])?;
    let mut words = text.split_whitespace().map(|word| word.trim_prefix('v'));
    let version = words.find(|word| word.starts_with(|letter: char| letter.is_ascii_digit()));
    Ok(version.with_context(|| format!("{} does not tell its version", program.display()))?.into())
}

impl Bundle {
    /// Copies `program`, its libraries and what `extras` names into `engines`, unless that was done before.
    pub(crate) fn install(
        engines: &Path,
        name: &str,
        program: &Path,
        extras: impl FnOnce() -> Result<Vec<PathBuf>>,
    ) -> Result<Self> {
        let stamp =
            |path: &Path| fs::metadata(path).map(|file| (file.len(), file.mtime(), file.mtime_nsec()));
        // The loader's cache changes with every library upgrade, so security fixes reach new sandboxes.
        let stamps = (
            stamp(program).with_context(|| program.display().to_string())?,
            stamp("/etc/ld.so.cache".as_ref()).ok(),
        );
        let key = xxhash_rust::xxh3::xxh3_64(format!("{stamps:?}").as_bytes());
        let bundle = Self { directory: engines.join(format!("{name}-{key:016x}")) };
        if bundle.exists() {
            return Ok(bundle);
        }
        fs::create_dir_all(engines)?;
        let staging = tempfile::tempdir_in(engines)?;
        let mut files = vec![(program.to_owned(), PROGRAM.into())];
        for line in output("ldd", &[program.as_ref()])?.lines() {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                [name, "=>", "not", "found"] => {
                    anyhow::bail!("{} needs {name}, which is missing", program.display())
                }
                [name, "=>", path, _] if !name.contains('/') => files.push((path.into(), name.into())),
                [path, ..] if path.starts_with('/') => files.push((path.into(), LOADER.into())),
                _ => {}
            }
        }
        files.extend(
            extras()?.into_iter().map(|path| (path.clone(), path.file_name().unwrap_or_default().to_owned())),
        );
        for (source, name) in files {
            let target = staging.path().join(name);
            fs::copy(&source, &target).with_context(|| format!("copy {}", source.display()))?;
            fs::set_permissions(target, fs::Permissions::from_mode(0o555))?;
        }
        fs::write(staging.path().join(VERSION), version_of(program)?)?;
        for file in fs::read_dir(staging.path())? {
            fs::File::open(file?.path())?.sync_all()?;
        }
        fs::set_permissions(staging.path(), fs::Permissions::from_mode(0o755))?;
        fs::File::open(staging.path())?.sync_all()?;
        // Losing a race to another process is as good as winning it.
        let published = fs::rename(staging.path(), &bundle.directory);
        ensure!(bundle.exists(), "cannot make {}: {published:?}", bundle.directory.display());
        fs::File::open(engines)?.sync_all()?;
        Ok(bundle)
    }

    pub fn exists(&self) -> bool {
        self.directory.join(PROGRAM).exists()
    }

    pub fn version(&self) -> Result<String> {
        fs::read_to_string(self.directory.join(VERSION))
            .with_context(|| format!("read {}", self.directory.display()))
    }

    /// How to run it from the jail's root.
    pub(crate) fn command(&self) -> Vec<String> {
        let program = format!("{NAME}/{PROGRAM}");
        if self.directory.join(LOADER).exists() {
            vec![format!("{NAME}/{LOADER}"), "--library-path".into(), NAME.into(), program]
        } else {
            vec![program]
        }
    }
}
