//! Export and import.

use std::io::{self, BufWriter, Read};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use sandfork_api::{Code, EventKind, Result};
use sandfork_store::{Damaged, Durability, Exported, SnapshotRecord};
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use crate::errors::Coded;
use crate::{Core, new_id, since_epoch, validate};

const BUFFER: usize = 256 << 10;

impl Core {
    pub async fn export(&self, id: &str) -> Result<impl Stream<Item = Result<Bytes>> + Send + use<>> {
        let ((record, pin), store) = (self.find_snapshot(None, id).await?, self.0.host.store.clone());
        let checked = async {
            let (capture, store) = (pin.load().await?, store.clone());
            tokio::task::spawn_blocking(move || store.check(&capture.manifest).map(|()| capture)).await?
        };
        let exported = Exported { record, capture: checked.await.internal("export the snapshot")? };
        let (writer, reader) = tokio::io::duplex(BUFFER);
        let writer = BufWriter::with_capacity(BUFFER, SyncIoBridge::new(writer));
        let writing = tokio::task::spawn_blocking(move || store.export(&exported, writer));
        let failure = stream::once(async {
            async { writing.await? }.await.internal("export the snapshot").err().map(Err)
        });
        let pieces = ReaderStream::with_capacity(reader, BUFFER)
            .map(|piece| piece.map_err(anyhow::Error::from).internal("export"));
        Ok(pieces.chain(failure.filter_map(std::future::ready)))
    }

    /// Makes a held snapshot with a new id and no name.
    pub async fn import(
        &self,
        archive: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<String> {
        let (core, mut archive) = (self.clone(), SyncIoBridge::new(StreamReader::new(Box::pin(archive))));
        let reading = tokio::task::spawn_blocking(move || {
            let host = &core.0.host;
            let imported = host.store.import(&mut archive, |manifest| {
                // The engine that it names is a directory of another host. Ours is used if it is the same.
                let ours = host.store.directory().relative(&host.engine.bundle.directory)?;
                manifest.bundle =
                    if manifest.engine == host.engine.identity { ours } else { "engines/none".into() };
                Ok(validate::allowed_shape(&core.0.config, manifest.shape).map(drop)?)
            });
            // A client that is still sending would see a reset in place of the reason.
            let _ = io::copy(&mut archive.take(1 << 30), &mut io::sink());
            imported
        });
        let Exported { mut record, capture } = match async { reading.await? }.await {
            Err(error) if error.is::<Damaged>() => {
                return Err(Code::InvalidRequest.because(format!("{error:#}")));
            }
            imported => imported.internal("import the archive")?,
        };
        validate::settings(&record.settings)?;
        self.0.host.network(&record.settings)?;
        // Another host's id may mean another image here.
        record.settings.image_id.take_if(|id| !self.0.images.has_root(id, &capture.manifest.guest.image));
        let (id, created_at) = (new_id(), since_epoch().as_secs());
        let (name, parent_snapshot_id, retired_at) = (None, None, None);
        let record = SnapshotRecord {
            id: id.clone(),
            name,
            parent_snapshot_id,
            created_at,
            retired_at,
            transient: false,
            ..record
        };
        let recorded = self.0.host.store.transact(Durability::Synced, move |records| {
            records.add_capture(&capture)?;
            records.put_snapshot(&record, &capture.pin)
        });
        recorded.await.internal("record the snapshot")?;
        self.announce(EventKind::SnapshotCreated, None, Some(&id));
        self.0.snapshot_added.notify_one();
        Ok(id)
    }
}
