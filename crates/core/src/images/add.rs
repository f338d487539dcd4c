//! Adding an image. Its file is complete and synced before a row names it.

use std::mem::DropGuard;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use sandfork_api::{Code, CreateImage, Result};
use sandfork_oci::{Fault, Job, Reference, Source};
use sandfork_store::{Durability, ImageRecord, Pin};

use super::{Image, cache};
use crate::errors::Coded;
use crate::locks::{Kind, hold};
use crate::{Core, Role, crash, since_epoch, validate};

enum Origin {
    Registry(Reference),
    File { path: String, name: Option<String> },
}

impl Core {
    /// Callers that want the same id wait for each other, and all but the first then find it taken. A caller that
    /// goes away cancels its import.
    pub async fn add_image(&self, request: CreateImage) -> Result<sandfork_api::Image> {
        validate::image_id(&request.id)?;
        let stop = self.0.closing.child_token();
        let _stop_on_leaving = stop.clone().drop_guard();
        let job = Job { max_bytes: u64::from(self.0.config.max_image_mib) << 20, stop, ..Job::default() };
        self.detached(async move |core| core.add_image_now(request, Arc::new(job)).await).await
    }

    async fn add_image_now(&self, request: CreateImage, job: Arc<Job>) -> Result<sandfork_api::Image> {
        let (CreateImage { id, r#ref, path, snapshot_id }, catalog) = (request, &self.0.images.catalog);
        let _turn = self.0.locks.lock(Kind::Image, &id).await;
        if self.0.images.find(Some(&id)).is_ok() {
            return Err(Code::NameTaken.because(format!("there already is an image {id}")));
        }
        hold(catalog).imports.insert(id.clone(), (job.clone(), None));
        let _listed = DropGuard::new(&id, |id| drop(hold(catalog).imports.remove(id)));
        let (record, warm) = match (r#ref, path, snapshot_id) {
            (None, None, Some(snapshot_id)) => self.warm_image(snapshot_id).await?,
            (Some(reference), None, None) => {
                let reference = reference.parse().or_code(Code::InvalidRequest, "use ref")?;
                (self.cold_image(id.clone(), Origin::Registry(reference), job).await?, None)
            }
            (name, Some(path), None) => {
                (self.cold_image(id.clone(), Origin::File { path, name }, job).await?, None)
            }
            _ => return validate::invalid("give one of ref, path and snapshot_id".into()),
        };
        crash::point("image.written");
        let record = ImageRecord { id: id.clone(), created_at: since_epoch().as_secs(), ..record };
        let image = Arc::new(Image { record: record.clone(), warm: warm.clone() });
        let recorded = self
            .0
            .host
            .store
            .transact(Durability::Synced, move |records| records.add_image(&record, warm.as_ref()));
        recorded.await.internal("record the image")?;
        tracing::info!(image = id, "ImageAdded");
        hold(catalog).images.insert(id.clone(), image.clone());
        Ok(image.summary(None))
    }

    async fn warm_image(&self, snapshot_id: String) -> Result<(ImageRecord, Option<Pin>)> {
        let (mut snapshot, pin) = self.find_snapshot(None, &snapshot_id).await?;
        if !snapshot.settings.drives.is_empty() {
            return validate::invalid(format!(
                "snapshot {snapshot_id} has drives, which an image cannot have"
            ));
        }
        for kept in &snapshot.settings.secrets {
            snapshot.settings.env.remove(&kept.secret.env);
        }
        let manifest = pin.load().await.internal("read the snapshot")?.manifest;
        self.0.host.bundle_for(&manifest)?;
        let record = ImageRecord {
            size_bytes: snapshot.size_bytes,
            root: manifest.guest.image.clone(),
            shape: Some(manifest.shape),
            env: snapshot.settings.env,
            workdir: snapshot.settings.workdir,
            user: snapshot.settings.user,
            egress: snapshot.settings.egress,
            snapshot_id: Some(snapshot_id),
            ..ImageRecord::default()
        };
        Ok((record, Some(pin)))
    }

    async fn cold_image(&self, id: String, origin: Origin, job: Arc<Job>) -> Result<ImageRecord> {
        let doing = match &origin {
            Origin::Registry(reference) => format!("pull {reference}"),
            Origin::File { path, .. } if Path::new(path).is_absolute() => format!("import {path:.300}"),
            Origin::File { path, .. } => {
                return validate::invalid(format!("path must be absolute, not {path:.300?}"));
            }
        };
        let core = self.clone();
        let imported =
            async { tokio::task::spawn_blocking(move || core.import_root(&id, &origin, job)).await? }.await;
        self.refuse_if_closing()?;
        let code = match imported.as_ref().err().and_then(|error| error.downcast_ref()) {
            Some(Fault::NotInRegistry(_)) => Code::ImageNotFound,
            Some(Fault::Registry(_)) => Code::RegistryFailed,
            Some(Fault::Cancelled) => Code::Interrupted,
            None => Code::InvalidRequest,
        };
        imported.or_code(code, &doing)
    }

    /// Blocks.
    fn import_root(&self, id: &str, origin: &Origin, job: Arc<Job>) -> anyhow::Result<ImageRecord> {
        let (config, store) = (&self.0.config, &self.0.host.store);
        let (shelf, private) = (store.root_shelf()?, config.role == Role::Private);
        if private {
            cache::expire(store)?;
        }
        let (source, mut record) = match origin {
            Origin::Registry(reference) => {
                if private
                    && !config.pull_always
                    && let Some(record) = cache::recall(store, reference)
                {
                    return Ok(record);
                }
                let source = Source::from_registry(reference, &config.insecure_registries, job.clone())?;
                (source, ImageRecord { reference: Some(reference.to_string()), ..ImageRecord::default() })
            }
            Origin::File { path, name } => {
                let source =
                    Source::from_path(path.as_ref(), name.as_deref(), &store.path(shelf), job.clone())?;
                (source, ImageRecord { path: Some(path.clone()), ..ImageRecord::default() })
            }
        };
        let defaults = source.defaults.clone();
        validate::env(&defaults.env)?;
        (record.env, record.workdir, record.user) = (defaults.env, defaults.workdir, defaults.user);
        (record.root, record.digest) =
            (format!("{shelf}/{}", source.key), source.digest.as_ref().map(ToString::to_string));
        hold(&self.0.images.catalog).imports.insert(id.into(), (job.clone(), Some(record.root.clone())));
        store.provide_root(&record.root, || job.check(), |file| source.write(file))?;
        record.size_bytes = store.path(&record.root).metadata()?.size();
        if private {
            cache::remember(store, &record)?;
        }
        Ok(record)
    }
}
