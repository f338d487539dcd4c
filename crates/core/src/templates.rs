//! A freshly booted guest of each image and shape, captured once and shared by every process on the data directory.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::os::unix::fs::DirBuilderExt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::Context;
use sandfork_api::Result;
use sandfork_engine::{DriveSlot, Shape};
use sandfork_store::{CACHE, Capture, IMAGES, Layer};

use crate::errors::Coded;
use crate::guest::rehearse;
use crate::host::Host;
use crate::locks::hold;
use crate::machine::boot_and_capture;
use crate::{Progress, crash};

const SHELF: &str = "templates";
/// Names the manifest. It is written last, so a template without it is unfinished.
const RECORD: &str = "template-v1.json";
/// Beyond this many shapes of one image, those that nothing needs or has lately used are removed.
const MAX_TEMPLATES: usize = 16;
const LATELY: Duration = Duration::from_mins(10);
/// Reads what most sandboxes run first into the page cache, where all of them share it.
const PRELOAD: &str =
    "bash -lc 'ls; cat; env' </dev/null; python3 -c 'import json, os, re, subprocess, typing'";

type Slot = Arc<tokio::sync::Mutex<Option<Capture>>>;

pub struct Templates {
    host: Arc<Host>,
    progress: Progress,
    /// Starts the name of every template that fits this release, engine and processor.
    generation: String,
    slots: Mutex<HashMap<String, (Slot, SystemTime)>>,
}

/// The root of the template at `path`, unless that is the default image.
pub fn root_of(path: &str) -> Option<String> {
    Some(path.strip_prefix(SHELF)?.split_once('@')?.1.replacen('-', "/", 1))
}

impl Templates {
    pub fn new(host: Arc<Host>, progress: Progress) -> anyhow::Result<Self> {
        let bundle = host.engine.bundle.directory.file_name();
        // An emulated guest is told the rate of this processor's clock as it boots.
        let inputs = (
            sandfork_engine::MACHINE_REVISION,
            &host.guest,
            &host.engine.identity,
            bundle,
            sandfork_engine::cpu_name()?,
            crate::guest::interpreter_preload(),
        );
        let generation =
            format!("{SHELF}/{:016x}", xxhash_rust::xxh3::xxh3_64(format!("{inputs:?}").as_bytes()));
        Ok(Self { host, progress, generation, slots: Mutex::default() })
    }

    /// `root` is the file that the guest mounts, relative to the data directory.
    pub async fn get(&self, root: &str, shape: Shape) -> Result<Capture> {
        let name = format!("{}-{}x{}x{}", self.generation, shape.vcpus, shape.memory_mib, shape.disk_mib);
        let slots = shape.drives.into_iter().flatten().map(|slot| match slot {
            DriveSlot::Writable => "+rw".into(),
            DriveSlot::ReadOnly { size_mib } => format!("+ro{size_mib}"),
        });
        let name = name + &slots.collect::<String>();
        let name =
            if root == self.host.guest.image { name } else { format!("{name}@{}", root.replace('/', "-")) };
        let slot = {
            let mut slots = hold(&self.slots);
            let (slot, used) =
                slots.entry(name.clone()).or_insert_with(|| (Slot::default(), SystemTime::UNIX_EPOCH));
            *used = SystemTime::now();
            slot.clone()
        };
        let mut slot = slot.lock().await;
        if let Some(template) = &*slot {
            return Ok(template.clone());
        }
        let template =
            crash::exempt(self.load_or_build(name, root, shape)).await.internal("prepare a template")?;
        Ok(slot.insert(template).clone())
    }

    async fn load_or_build(&self, name: String, root: &str, shape: Shape) -> anyhow::Result<Capture> {
        let (store, directory) = (self.host.store.clone(), self.host.store.path(&name));
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
        let turn = File::open(&directory)?;
        let turn = tokio::task::spawn_blocking(move || turn.lock().map(|()| turn)).await??;
        if let Ok(record) = fs::read(directory.join(RECORD)) {
            let loaded = async {
                let template = store.pin_shared(serde_json::from_slice(&record)?).load().await?;
                let (store, manifest) = (store.clone(), template.manifest.clone());
                tokio::task::spawn_blocking(move || store.check(&manifest)).await?.map(|()| template)
            };
            match loaded.await {
                Ok(template) => return Ok(template),
                // Snapshots may need its sound files, so they stay.
                Err(error) => tracing::warn!("booting anew: {error:#}"),
            }
        } else {
            fs::read_dir(&directory)?.try_for_each(|leftover| fs::remove_file(leftover?.path()))?;
        }

        let warm_up = crate::images::builtin::provide(&self.host, root, &self.progress).await?;
        (self.progress)(&format!(
            "template: booting {} vCPUs with {} MiB, once",
            shape.vcpus, shape.memory_mib
        ));
        let (formatter, target) = (store.clone(), name.clone());
        let format =
            move || formatter.adopt_disk(&target, |path| sandfork_image::format_disk(path, shape.disk_mib));
        let blank: Layer = tokio::task::spawn_blocking(format).await??;
        let (image, disk) = (root.to_owned(), vec![blank.clone()]);
        // The login scripts of a user's image may do anything, and would leave their traces in every sandbox.
        let preload =
            if root == self.host.guest.image { PRELOAD } else { warm_up.as_deref().unwrap_or("true") };
        let booted =
            boot_and_capture(&self.host, shape, image, disk, Some(name), |agent| rehearse(agent, preload))
                .await;
        if !booted.as_ref().is_ok_and(|(template, _)| template.manifest.disk.contains(&blank)) {
            fs::remove_file(store.path(&blank.path))?;
        }
        let (template, _) = booted?;
        let mut record = tempfile::NamedTempFile::new_in(&directory)?;
        serde_json::to_writer(&mut record, template.pin.manifest_file())?;
        record.as_file().sync_all()?;
        record.persist(directory.join(RECORD))?;
        turn.sync_all()?;
        File::open(store.path(SHELF))?.sync_all().context("sync the templates")?;
        Ok(template)
    }

    /// Unloads the templates of users' images that are not among `roots`, and those beyond the limit, which it
    /// returns.
    pub fn let_go(&self, roots: &[String]) -> anyhow::Result<Vec<String>> {
        let store = &self.host.store;
        let mut ours = Vec::new();
        for entry in fs::read_dir(store.path(SHELF)).into_iter().flatten().flatten() {
            let (name, made) = (store.directory().relative(&entry.path())?, entry.metadata()?.modified()?);
            if name.starts_with(&self.generation) {
                ours.push((hold(&self.slots).get(&name).map_or(made, |slot| slot.1), name));
            }
        }
        ours.sort_unstable_by(|a, b| b.cmp(a));
        let is_old = |used: &SystemTime| used.elapsed().is_ok_and(|age| age > LATELY);
        // Each image has a limit of its own, so that one image's shapes do not push another's out.
        let mut counts = HashMap::<_, usize>::new();
        let surplus = ours.into_iter().filter(|(used, name)| {
            let count = counts.entry(root_of(name)).or_default();
            *count += 1;
            *count > MAX_TEMPLATES && is_old(used)
        });
        let surplus: Vec<_> = surplus.map(|(_, name)| name).collect();
        hold(&self.slots).retain(|name, (slot, used)| {
            let orphaned = root_of(name).is_some_and(|root| !roots.contains(&root));
            Arc::strong_count(slot) > 1 || !(orphaned || surplus.contains(name) && is_old(used))
        });
        Ok(surplus)
    }

    /// Removes the shared files that are not `needed` and that no new sandbox would use. What other releases or
    /// engines made goes only `at_start`: later it may be the set-up for an upgrade. Blocks.
    pub fn prune(
        &self,
        mut needed: HashSet<String>,
        roots: &[&str],
        surplus: &[String],
        at_start: bool,
    ) -> anyhow::Result<Vec<File>> {
        let store = &self.host.store;
        needed.extend(self.host.guest.each().map(str::to_owned));
        needed.insert(store.directory().relative(&self.host.engine.bundle.directory)?);
        // Held throughout, so that no create begins to load what is being removed.
        let slots = hold(&self.slots);
        needed.extend(slots.keys().cloned());
        let is_orphaned = |path: &str| {
            root_of(path).is_some_and(|root| root.starts_with(IMAGES) && !roots.contains(&&*root))
        };
        store.directory().prune(&needed, |path| match path.split_once('/').unwrap_or_default() {
            (IMAGES, _) => true,
            (CACHE, _) => false,
            _ if is_orphaned(path) => true,
            _ if path.starts_with(&self.generation) => surplus.iter().any(|name| name == path),
            _ if !at_start => false,
            (SHELF, _) => true,
            ("engines", _) => store.path(path).is_dir(),
            (_, file) => {
                ["kernel-", "initrd-", "modules-", "image-"].iter().any(|kind| file.starts_with(kind))
            }
        })
    }
}
