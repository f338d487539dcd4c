//! Decides what is out of date, and keeps the record of which files are current.
//!
//! Each part is recorded with a fingerprint of its inputs. Files are published before the record names
//! them, so an interruption loses work and never leaves a broken state.

use std::path::{Path, PathBuf};
use std::{fs, panic, thread};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::directory::Directory;
use crate::{Progress, default_image, initrd, kernel};

/// Says which files are current. The version is in the name, so that releases can share a directory.
pub const RECORD_FILE: &str = "current-v1.json";

/// The files that a guest boots from. They are read-only, never change, and are named by their content.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Guest {
    /// An ELF `vmlinux`.
    pub kernel: PathBuf,
    /// A cpio archive with the agent as `/init`, and `/modules/*.ko` to load in the order of their names.
    pub initrd: PathBuf,
    /// `/lib/modules/VERSION`, as EROFS.
    pub modules: PathBuf,
    /// The default root file system, as EROFS.
    pub image: PathBuf,
}

/// The current files, whatever the agent. With these and [`RECORD_FILE`], [`prepare`] needs no network.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Base {
    pub kernel: PathBuf,
    /// The initrd without its agent.
    pub drivers: PathBuf,
    pub modules: PathBuf,
    pub image: PathBuf,
    /// The latest initrd, if one was ever made, whichever agent it holds.
    pub initrd: Option<PathBuf>,
}

/// Builds whatever `dir` lacks of a guest that runs `agent`, and returns its files. Removes none.
pub fn prepare(dir: &Path, agent: &[u8], progress: Progress) -> Result<Guest> {
    let agent_hash = fingerprint(agent);
    if let Some(guest) = Record::load(dir).guest(dir, &agent_hash) {
        return Ok(guest);
    }
    update(dir, progress, |directory, record| {
        if let Some(guest) = record.guest(dir, &agent_hash) {
            return Ok(guest);
        }
        let base = build_base(directory, record, progress)?;
        progress("initrd: packing the agent");
        let files = initrd::build(directory, &base.drivers, agent).context("cannot build the initrd")?;
        let initrd = dir.join(&files);
        record.initrd = Some(Part { inputs: initrd_inputs(&base, &agent_hash), files });
        record.save(directory)?;
        Ok(Guest { kernel: base.kernel, initrd, modules: base.modules, image: base.image })
    })
}

/// Like [`prepare`], for a caller that has no agent.
pub fn prepare_base(dir: &Path, progress: Progress) -> Result<Base> {
    match Record::load(dir).base(dir) {
        Some(base) => Ok(base),
        None => update(dir, progress, |directory, record| build_base(directory, record, progress)),
    }
}

fn update<T>(
    dir: &Path,
    progress: Progress,
    change: impl FnOnce(&Directory, &mut Record) -> Result<T>,
) -> Result<T> {
    Directory::lock(dir, progress)
        .and_then(|directory| change(&directory, &mut Record::load(dir)))
        .with_context(|| format!("cannot prepare the guest in {}", dir.display()))
}

fn build_base(directory: &Directory, record: &mut Record, progress: Progress) -> Result<Base> {
    let dir = directory.path();
    let needs_image = record.image(dir).is_none();
    thread::scope(|scope| {
        let image = needs_image
            .then(|| scope.spawn(|| default_image::build(&default_image::RECIPE, directory, progress)));
        let kernel_outcome = match record.kernel(dir) {
            Some(_) => Ok(()),
            None => kernel::build(directory, progress).context("cannot build the kernel").and_then(|files| {
                record.kernel = Some(Part { inputs: kernel::RECIPE.fingerprint(), files });
                record.save(directory)
            }),
        };
        // A finished image is worth recording even when the kernel failed.
        if let Some(image) = image {
            let built = image.join().unwrap_or_else(|panic| panic::resume_unwind(panic));
            let files = built.context("cannot build the default image")?;
            record.image = Some(Part { inputs: default_image::RECIPE.fingerprint(), files });
            record.save(directory)?;
        }
        kernel_outcome
    })?;
    record.base(dir).context("a file was removed while the others were being built")
}

pub(crate) fn fingerprint(bytes: &[u8]) -> String {
    format!("{:032x}", xxh3_128(bytes))
}

fn initrd_inputs(base: &Base, agent_hash: &str) -> String {
    let drivers = base.drivers.file_name().unwrap_or_default();
    fingerprint(&[drivers.as_encoded_bytes(), agent_hash.as_bytes()].concat())
}

#[derive(Default, Deserialize, Serialize)]
struct Record {
    kernel: Option<Part<kernel::Files>>,
    image: Option<Part<String>>,
    initrd: Option<Part<String>>,
}

/// File names are relative, so that the directory can be copied or moved.
#[derive(Deserialize, Serialize)]
struct Part<T> {
    inputs: String,
    files: T,
}

impl Record {
    /// A record that cannot be read costs a rebuild and nothing more.
    fn load(dir: &Path) -> Self {
        let content = fs::read(dir.join(RECORD_FILE)).unwrap_or_default();
        serde_json::from_slice(&content).unwrap_or_default()
    }

    fn save(&self, directory: &Directory) -> Result<()> {
        directory.replace(RECORD_FILE, &serde_json::to_vec_pretty(self)?)
    }

    fn kernel(&self, dir: &Path) -> Option<[PathBuf; 3]> {
        let files = made_from(&self.kernel, &kernel::RECIPE.fingerprint())?;
        Some([present(dir, &files.kernel)?, present(dir, &files.drivers)?, present(dir, &files.modules)?])
    }

    fn image(&self, dir: &Path) -> Option<PathBuf> {
        present(dir, made_from(&self.image, &default_image::RECIPE.fingerprint())?)
    }

    fn base(&self, dir: &Path) -> Option<Base> {
        let [kernel, drivers, modules] = self.kernel(dir)?;
        let initrd = self.initrd.as_ref().and_then(|part| present(dir, &part.files));
        Some(Base { kernel, drivers, modules, image: self.image(dir)?, initrd })
    }

    fn guest(&self, dir: &Path, agent_hash: &str) -> Option<Guest> {
        let base = self.base(dir)?;
        let initrd = present(dir, made_from(&self.initrd, &initrd_inputs(&base, agent_hash))?)?;
        Some(Guest { kernel: base.kernel, initrd, modules: base.modules, image: base.image })
    }
}

fn made_from<'a, T>(part: &'a Option<Part<T>>, inputs: &str) -> Option<&'a T> {
    part.as_ref().filter(|part| part.inputs == inputs).map(|part| &part.files)
}

fn present(dir: &Path, name: &str) -> Option<PathBuf> {
    Some(dir.join(name)).filter(|path| path.is_file())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::io::Write;
    use std::os::unix::fs::PermissionsExt;
    use std::sync::mpsc;

    use tempfile::TempDir;

    use super::*;

    fn idle(step: &str) {
        panic!("there should be nothing to do, but: {step}");
    }

    /// A directory as `prepare_base` leaves it, with stand-ins for what comes from Debian.
    fn with_base() -> TempDir {
        let dir = TempDir::new().unwrap();
        let directory = Directory::lock(dir.path(), &idle).unwrap();
        let store = |stem: &str| {
            let mut draft = directory.draft().unwrap();
            draft.write_all(stem.as_bytes()).unwrap();
            directory.publish(draft, stem, "").unwrap()
        };
        let drivers = initrd::store_drivers(&directory, &BTreeMap::new()).unwrap();
        let files = kernel::Files { kernel: store("kernel"), drivers, modules: store("modules") };
        let record = Record {
            kernel: Some(Part { inputs: kernel::RECIPE.fingerprint(), files }),
            image: Some(Part { inputs: default_image::RECIPE.fingerprint(), files: store("image") }),
            initrd: None,
        };
        record.save(&directory).unwrap();
        dir
    }

    #[test]
    fn a_new_agent_adds_an_initrd_and_changes_nothing_else() {
        let dir = with_base();
        let old = prepare(dir.path(), b"old agent", &|_| {}).unwrap();
        assert_eq!(prepare(dir.path(), b"old agent", &idle).unwrap(), old);

        let new = prepare(dir.path(), b"new agent", &|step| assert!(step.starts_with("initrd:"))).unwrap();
        assert_eq!(Guest { initrd: old.initrd.clone(), ..new.clone() }, old);
        for (initrd, agent) in [(&old.initrd, "old agent"), (&new.initrd, "new agent")] {
            assert!(fs::read_to_string(initrd).unwrap().contains(agent));
            assert_eq!(initrd.metadata().unwrap().permissions().mode() & 0o777, 0o444);
        }
        assert_eq!(prepare(dir.path(), b"old agent", &|_| {}).unwrap(), old);
    }

    #[test]
    fn a_changed_recipe_or_a_missing_file_outdates_only_its_part() {
        let dir = with_base();
        let mut record = Record::load(dir.path());
        let base = record.base(dir.path()).unwrap();
        record.image.as_mut().unwrap().inputs = fingerprint(b"an older recipe");
        assert!(record.image(dir.path()).is_none() && record.kernel(dir.path()).is_some());

        fs::remove_file(base.modules).unwrap();
        let record = Record::load(dir.path());
        assert!(record.image(dir.path()).is_some() && record.kernel(dir.path()).is_none());
    }

    #[test]
    fn a_second_run_waits_for_the_first_and_removes_its_leftovers() {
        let dir = with_base();
        let first = Directory::lock(dir.path(), &idle).unwrap();
        let (_, leftover) = first.draft().unwrap().keep().unwrap();
        let (report, steps) = mpsc::channel();
        thread::scope(|scope| {
            let second =
                scope.spawn(|| prepare(dir.path(), b"agent", &|step| report.send(step.to_owned()).unwrap()));
            assert!(steps.recv().unwrap().starts_with("waiting for another process"));
            assert!(leftover.exists());
            drop(first);
            assert!(second.join().unwrap().unwrap().initrd.exists());
        });
        assert!(!leftover.exists());
    }
}
