//! What sandboxes are created from.
//!
//! A cold image is a root file system, which boots into a template for each shape. A warm image is a capture.

mod add;
pub mod builtin;
mod cache;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use sandfork_api::{Code, CreateSandbox, Egress, ImageImport, Result};
use sandfork_engine::{NO_DRIVES, Shape};
use sandfork_oci::Job;
use sandfork_store::{Capture, Durability, ImageRecord, Pin, Settings};

use crate::errors::Coded;
use crate::locks::{Kind, hold};
use crate::{Config, Core, validate};

const HINT: &str = "sandfork brings its own agent, so the image needs none";

/// It cannot be deleted while anyone but the catalog holds it.
pub struct Image {
    /// The default image has an empty id.
    record: ImageRecord,
    warm: Option<Pin>,
}

pub struct Images {
    default: Arc<Image>,
    catalog: Mutex<Catalog>,
}

#[derive(Default)]
struct Catalog {
    images: HashMap<String, Arc<Image>>,
    /// By id, with the root that each is about to record.
    imports: HashMap<String, (Arc<Job>, Option<String>)>,
}

impl Image {
    pub fn id(&self) -> Option<&str> {
        Some(self.record.id.as_str()).filter(|id| !id.is_empty())
    }

    /// What `request` asks for. A warm image supplies the defaults, and allows nothing else.
    pub fn shape(&self, config: &Config, request: &CreateSandbox) -> Result<Shape> {
        let Some(warm @ Shape { vcpus, memory_mib, disk_mib, .. }) = self.record.shape else {
            return validate::shape(config, request);
        };
        let filled = CreateSandbox {
            vcpu_count: request.vcpu_count.or(Some(vcpus)),
            mem_size_mib: request.mem_size_mib.or(Some(memory_mib)),
            disk_size_mib: request.disk_size_mib.or(Some(disk_mib)),
            ..request.clone()
        };
        (validate::shape(config, &filled)? == warm).then_some(warm).ok_or_else(|| {
            Code::InvalidRequest.because(format!(
                "image {} is warm, so its sandboxes have its snapshot's devices: vcpu_count {vcpus}, \
                 mem_size_mib {memory_mib} and disk_size_mib {disk_mib}",
                self.record.id
            ))
        })
    }

    /// A warm image's processes stay as confined as they were, unless the create says otherwise.
    pub fn egress(&self) -> Egress {
        self.record.egress.clone()
    }

    /// `settings` on top of what the image says.
    pub fn under(&self, settings: Settings) -> Settings {
        Settings {
            env: self.record.env.clone().into_iter().chain(settings.env).collect(),
            workdir: self.record.workdir.clone(),
            user: self.record.user.clone(),
            image_id: self.id().map(str::to_owned),
            ..settings
        }
    }

    fn summary(&self, in_use_by: Option<String>) -> sandfork_api::Image {
        let record = self.record.clone();
        sandfork_api::Image {
            id: record.id,
            size_mib: record.size_bytes.div_ceil(1 << 20),
            created_at_unix: record.created_at,
            in_use_by,
            guest_agent_verified: false,
            verification_hint: HINT.into(),
            r#ref: record.reference,
            path: record.path,
            snapshot_id: record.snapshot_id,
            digest: record.digest,
            workdir: record.workdir,
            user: record.user,
        }
    }
}

fn no_image(id: &str) -> sandfork_api::Error {
    Code::ImageNotFound.because(format!("image not found: {id:.300}"))
}

impl Images {
    pub fn new(default_root: String, recorded: Vec<(ImageRecord, Option<Pin>)>) -> Self {
        let images =
            recorded.into_iter().map(|(record, warm)| (record.id.clone(), Arc::new(Image { record, warm })));
        let default =
            Image { record: ImageRecord { root: default_root, ..ImageRecord::default() }, warm: None };
        Self {
            default: Arc::new(default),
            catalog: Mutex::new(Catalog { images: images.collect(), ..Catalog::default() }),
        }
    }

    pub fn find(&self, id: Option<&str>) -> Result<Arc<Image>> {
        let Some(id) = id else { return Ok(self.default.clone()) };
        hold(&self.catalog).images.get(id).cloned().or_else(|| builtin::find(id)).ok_or_else(|| no_image(id))
    }

    /// Whether the image `id` is made of `root`.
    pub fn has_root(&self, id: &str, root: &str) -> bool {
        hold(&self.catalog).images.get(id).is_some_and(|image| image.record.root == root)
    }
}

impl Core {
    /// What a new sandbox of `image` and `shape` starts from.
    pub(crate) async fn template(&self, image: &Image, shape: Shape) -> Result<Capture> {
        match &image.warm {
            Some(_) if shape.drives != NO_DRIVES => {
                validate::invalid(format!("image {} is warm, so it cannot take drives", image.record.id))
            }
            Some(pin) => pin.load().await.internal("read the image"),
            None => self.0.templates.get(&image.record.root, shape).await,
        }
    }

    /// Oldest first.
    pub async fn images(&self) -> Result<Vec<sandfork_api::Image>> {
        let mut images: Vec<_> =
            hold(&self.0.images.catalog).images.values().map(|image| image.summary(None)).collect();
        images.sort_by(|a, b| (a.created_at_unix, &a.id).cmp(&(b.created_at_unix, &b.id)));
        for image in &mut images {
            image.in_use_by = self.holder_of_image(&image.id).await?;
        }
        Ok(images)
    }

    pub fn image_imports(&self) -> Vec<ImageImport> {
        use std::sync::atomic::Ordering::Relaxed;
        let catalog = hold(&self.0.images.catalog);
        let imports = catalog.imports.iter().map(|(id, (job, _))| ImageImport {
            id: id.clone(),
            done_bytes: job.done_bytes.load(Relaxed),
            total_bytes: job.total_bytes.load(Relaxed),
        });
        imports.collect()
    }

    async fn holder_of_image(&self, id: &str) -> Result<Option<String>> {
        let mut live = self.0.registry.all().into_iter();
        if let Some(sandbox) = live.find(|sandbox| sandbox.record().settings.image_id.as_deref() == Some(id))
        {
            return Ok(Some(format!("sandbox {}", sandbox.id)));
        }
        let sought = id.to_owned();
        let snapshot = self.0.host.store.read(move |records| records.held_snapshot_of_image(&sought));
        let snapshot = snapshot.await.internal("list snapshots")?.map(|id| format!("snapshot {id}"));
        Ok(snapshot.or_else(|| self.0.pools.of_image(id).map(|id| format!("pool {id}"))))
    }

    /// Snapshots in history keep what they need of it. Returns once the rest of its space is free, unless a run
    /// without a daemon is under way.
    pub async fn delete_image(&self, id: &str) -> Result<()> {
        validate::image_id(id)?;
        let id = id.to_owned();
        self.detached(async move |core| {
            let _turn = core.0.locks.lock(Kind::Image, &id).await;
            let image = core.withdraw_image(&id).await?;
            let deleted = core.0.host.store.transact(Durability::Synced, {
                let id = id.clone();
                move |records| records.delete_image(&id)
            });
            if let Err(error) = deleted.await.internal("delete the image") {
                hold(&core.0.images.catalog).images.insert(id, image);
                return Err(error);
            }
            drop(image);
            if let Err(error) = core.prune(false).await {
                tracing::warn!(image = id, "cannot free its space yet: {error:#}");
            }
            Ok(())
        })
        .await
    }

    async fn withdraw_image(&self, id: &str) -> Result<Arc<Image>> {
        let in_use = |holder: &str| Code::Conflict.because(format!("image {id} is in use by {holder}"));
        self.0.images.find(Some(id))?;
        if let Some(holder) = self.holder_of_image(id).await? {
            return Err(in_use(&holder));
        }
        let mut catalog = hold(&self.0.images.catalog);
        let mut unused = catalog.images.extract_if(|key, image| key == id && Arc::strong_count(image) == 1);
        unused.next().map(|(_, image)| image).ok_or_else(|| in_use("a sandbox that is being created"))
    }

    /// Removes the roots, templates, guests and engines that nothing needs.
    pub(crate) async fn prune(&self, at_start: bool) -> anyhow::Result<()> {
        let store = &self.0.host.store;
        let roots: Vec<_> = hold(&self.0.images.catalog).roots().map(str::to_owned).collect();
        let surplus = self.0.templates.let_go(&roots)?;
        store.settle().await;
        let mut needed = store.read(|records| records.pinned_paths()).await?;
        let core = self.clone();
        tokio::task::spawn_blocking(move || {
            // Held throughout, so that no import comes to rely on a root that is being removed.
            let catalog = hold(&core.0.images.catalog);
            let roots: Vec<_> = catalog.roots().collect();
            needed.extend(
                roots.iter().flat_map(|&root| [root.into(), format!("{root}{}", sandfork_store::DRAFT)]),
            );
            let removed = core.0.templates.prune(needed, &roots, &surplus, at_start);
            drop(catalog);
            removed.map(drop)
        })
        .await?
    }
}

impl Catalog {
    fn roots(&self) -> impl Iterator<Item = &str> {
        let coming = self.imports.values().filter_map(|(_, root)| root.as_deref());
        self.images
            .values()
            .map(|image| image.record.root.as_str())
            .chain(coming)
            .chain([builtin::ROOT.as_str()])
    }
}
