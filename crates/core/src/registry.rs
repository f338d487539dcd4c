//! The live sandboxes, and who holds each name.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use sandfork_api::{Code, Result};

use crate::errors::no_sandbox;
use crate::locks::hold;
use crate::sandbox::Sandbox;

#[derive(Clone, PartialEq, Eq)]
pub enum Holder {
    Sandbox(String),
    Snapshot(String),
}

#[derive(Default)]
pub struct Registry(Mutex<Tables>);

#[derive(Default)]
struct Tables {
    /// Each with its place in the order of arrival.
    sandboxes: HashMap<String, (u64, Arc<Sandbox>)>,
    arrivals: u64,
    names: HashMap<String, Holder>,
}

impl Registry {
    /// It takes its name over from whoever held it.
    pub fn add(&self, sandbox: Arc<Sandbox>) {
        let tables = &mut *hold(&self.0);
        tables
            .names
            .extend(sandbox.record().name.clone().map(|name| (name, Holder::Sandbox(sandbox.id.clone()))));
        tables.arrivals += 1;
        tables.sandboxes.insert(sandbox.id.clone(), (tables.arrivals, sandbox));
    }

    /// Its name goes to `heir`, a snapshot, in the same instant.
    pub fn remove(&self, sandbox: &Sandbox, heir: Option<&str>) {
        let mut tables = hold(&self.0);
        tables.sandboxes.remove(&sandbox.id);
        if let Some(name) = sandbox.record().name.clone() {
            tables.names.remove(&name);
            tables.names.extend(heir.map(|heir| (name, Holder::Snapshot(heir.into()))));
        }
    }

    pub fn give_name(&self, name: String, snapshot: String) {
        hold(&self.0).names.insert(name, Holder::Snapshot(snapshot));
    }

    pub fn free_name(&self, name: &str, snapshot: &str) {
        let mut tables = hold(&self.0);
        if tables.names.get(name) == Some(&Holder::Snapshot(snapshot.into())) {
            tables.names.remove(name);
        }
    }

    pub fn holder(&self, name: &str) -> Option<Holder> {
        hold(&self.0).names.get(name).cloned()
    }

    pub fn require_free(&self, name: &str) -> Result<()> {
        let holder = match self.holder(name) {
            None => return Ok(()),
            Some(Holder::Sandbox(id)) => format!("sandbox {id}"),
            Some(Holder::Snapshot(id)) => format!("snapshot {id}"),
        };
        Err(Code::NameTaken.because(format!("the name {name} is held by {holder}")))
    }

    /// By id, or else by name.
    pub fn find(&self, key: &str) -> Result<Arc<Sandbox>> {
        let tables = hold(&self.0);
        let named = || match tables.names.get(key)? {
            Holder::Sandbox(id) => tables.sandboxes.get(id),
            Holder::Snapshot(_) => None,
        };
        tables
            .sandboxes
            .get(key)
            .or_else(named)
            .map(|(_, sandbox)| sandbox.clone())
            .ok_or_else(|| no_sandbox(key))
    }

    /// Oldest first.
    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        let mut all: Vec<_> = hold(&self.0).sandboxes.values().cloned().collect();
        all.sort_unstable_by_key(|(arrival, _)| *arrival);
        all.into_iter().map(|(_, sandbox)| sandbox).collect()
    }
}
