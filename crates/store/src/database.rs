//! One SQLite connection, on a thread of its own because its calls block.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::mpsc;

use anyhow::{Context, Result, ensure};
use rusqlite::{Connection, Transaction};

use crate::Durability;

/// Step N takes the schema from version N to N + 1. A released step never changes.
const MIGRATIONS: &[&str] = &[include_str!("schema-1.sql")];

type Job = Box<dyn FnOnce(&mut Connection) + Send>;

pub struct Database(mpsc::Sender<Job>);

pub fn connect(path: &Path) -> Result<Connection> {
    let open = || {
        // It holds secrets. SQLite gives its log the same mode.
        File::options().append(true).create(true).mode(0o600).open(path)?;
        let mut connection = Connection::open(path)?;
        // The directory's lock already keeps others out, and this spares a lock call per statement.
        connection.execute_batch(
            "PRAGMA auto_vacuum = FULL; PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL;
             PRAGMA journal_size_limit = 1048576; PRAGMA wal_autocheckpoint = 256; PRAGMA foreign_keys = ON;
             PRAGMA secure_delete = ON;",
        )?;
        connection.set_prepared_statement_cache_capacity(64);
        let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        let known = MIGRATIONS.len();
        ensure!(
            version as usize <= known,
            "it has schema version {version}, from a newer sandfork; this one knows {known}"
        );
        if (version as usize) < known {
            transact(&mut connection, Durability::Cached, |sql| {
                MIGRATIONS[version as usize..].iter().try_for_each(|step| sql.execute_batch(step))?;
                Ok(sql.pragma_update(None, "user_version", u32::try_from(known)?)?)
            })?;
        }
        Ok(connection)
    };
    open().with_context(|| format!("cannot open {}", path.display()))
}

pub fn transact<T>(
    connection: &mut Connection,
    durability: Durability,
    work: impl FnOnce(&Transaction<'_>) -> Result<T>,
) -> Result<T> {
    connection.execute_batch(match durability {
        Durability::Synced => "PRAGMA synchronous = FULL",
        Durability::Cached => "PRAGMA synchronous = NORMAL",
    })?;
    let transaction = connection.transaction()?;
    let result = work(&transaction)?;
    transaction.commit()?;
    Ok(result)
}

impl Database {
    pub fn start(mut connection: Connection) -> Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        std::thread::Builder::new()
            .name("database".into())
            .spawn(move || queue.iter().for_each(|job| job(&mut connection)))?;
        Ok(Self(jobs))
    }

    pub fn post(&self, job: impl FnOnce(&mut Connection) + Send + 'static) {
        let _ = self.0.send(Box::new(job));
    }

    pub async fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, replied) = tokio::sync::oneshot::channel();
        self.post(move |connection| drop(reply.send(job(connection))));
        replied.await.context("the database's thread has ended")?
    }
}
