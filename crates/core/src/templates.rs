//! A freshly booted guest of each shape, captured once and shared by every process on the data directory.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::DirBuilderExt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::Context;
use sandfork_api::Result;
use sandfork_engine::Shape;
use sandfork_store::{Capture, Layer};

use crate::errors::Coded;
use crate::guest::rehearse;
use crate::host::Host;
use crate::locks::hold;
use crate::machine::boot_and_capture;
use crate::{Progress, crash};

const SHELF: &str = "templates";
/// Names the manifest. It is written last, so a template without it is unfinished.
const RECORD: &str = "template-v1.json";
/// Beyond this many shapes, those that nothing needs or has lately used are removed.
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
        );
        let generation =
            format!("{SHELF}/{:016x}", xxhash_rust::xxh3::xxh3_64(format!("{inputs:?}").as_bytes()));
        Ok(Self { host, progress, generation, slots: Mutex::default() })
    }

    pub async fn get(&self, shape: Shape) -> Result<Capture> {
        let name = format!("{}-{}x{}x{}", self.generation, shape.vcpus, shape.memory_mib, shape.disk_mib);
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
        let template = crash::exempt(self.load_or_build(name, shape)).await.internal("prepare a template")?;
        Ok(slot.insert(template).clone())
    }

    async fn load_or_build(&self, name: String, shape: Shape) -> anyhow::Result<Capture> {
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

        (self.progress)(&format!(
            "template: booting {} vCPUs with {} MiB, once",
            shape.vcpus, shape.memory_mib
        ));
        let (formatter, target) = (store.clone(), name.clone());
        let format =
            move || formatter.adopt_disk(&target, |path| sandfork_image::format_disk(path, shape.disk_mib));
        let blank: Layer = tokio::task::spawn_blocking(format).await??;
        let (image, disk) = (self.host.guest.image.clone(), vec![blank.clone()]);
        let booted =
            boot_and_capture(&self.host, shape, image, disk, Some(name), |agent| rehearse(agent, PRELOAD))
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

    /// Removes the guests, engines and templates that no capture needs and no new sandbox would use. What other
    /// releases or engines made goes only `at_start`: later it may be the set-up for an upgrade.
    pub async fn prune(&self, at_start: bool) -> anyhow::Result<()> {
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
        let surplus: Vec<_> = ours
            .into_iter()
            .skip(MAX_TEMPLATES)
            .filter(|(used, _)| is_old(used))
            .map(|(_, name)| name)
            .collect();
        hold(&self.slots).retain(|name, (_, used)| !(surplus.contains(name) && is_old(used)));
        store.settle().await;

        let mut needed = store.read(|records| records.pinned_paths()).await?;
        needed.extend(self.host.guest.each().map(str::to_owned));
        needed.insert(store.directory().relative(&self.host.engine.bundle.directory)?);
        // Held throughout, so that no create begins to load what is being removed.
        let slots = hold(&self.slots);
        needed.extend(slots.keys().cloned());
        store.directory().prune(&needed, |path| match path.split_once('/').unwrap_or_default() {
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
