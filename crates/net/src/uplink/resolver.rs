//! Lookups by the host's `resolv.conf` and `hosts`, as they are now.

use std::sync::Mutex;
use std::time::SystemTime;

use hickory_resolver::TokioResolver;
use hickory_resolver::proto::rr::{Name, RData, RecordType};

use crate::hold;

const SETTINGS: [&str; 2] = ["/etc/resolv.conf", "/etc/hosts"];

pub enum Unresolved {
    NoSuchName,
    Failed(String),
}

fn failed(error: impl std::fmt::Display) -> Unresolved {
    Unresolved::Failed(format!("the host's resolver failed: {error}"))
}

#[derive(Default)]
pub struct Resolver(Mutex<Option<([Option<SystemTime>; 2], TokioResolver)>>);

impl Resolver {
    fn current(&self) -> Result<TokioResolver, Unresolved> {
        let changed = SETTINGS.map(|path| std::fs::metadata(path).and_then(|file| file.modified()).ok());
        match &mut *hold(&self.0) {
            Some((read, resolver)) if *read == changed => Ok(resolver.clone()),
            outdated => {
                let resolver = TokioResolver::builder_tokio().map_err(failed)?.build().map_err(failed)?;
                Ok(outdated.insert((changed, resolver)).1.clone())
            }
        }
    }

    /// Only a name without a dot goes through the host's search list.
    pub async fn look_up(&self, name: &str, kind: RecordType) -> Result<Vec<RData>, Unresolved> {
        let mut sought = Name::from_ascii(name).map_err(|_| Unresolved::NoSuchName)?;
        sought.set_fqdn(name.contains('.'));
        match self.current()?.lookup(sought, kind).await {
            Ok(found) => {
                let records = found.answers().iter().filter(|record| record.record_type() == kind);
                Ok(records.map(|record| record.data.clone()).collect())
            }
            Err(error) if error.is_nx_domain() => Err(Unresolved::NoSuchName),
            Err(error) if error.is_no_records_found() => Ok(Vec::new()),
            Err(error) => Err(failed(error)),
        }
    }
}
