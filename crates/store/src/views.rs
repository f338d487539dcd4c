//! Memory as one file that machines map privately, and so share through the page cache.
//!
//! A capture's first layer is such a file. A start writes the difference over the nearest view, or, if that
//! is too much, folds it into a new view first. Views are never synced: a new daemon discards them.

use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use sandfork_blocks::{BlockMap, Extent, SourceId, sparse};
use sandfork_engine::Patch;

use crate::layer::NewLayer;
use crate::{Manifest, Store, blocking};

const MAX_VIEWS: usize = 16;
const UNUSED_FOR: Duration = Duration::from_mins(10);

/// Its file lasts as long as this does.
pub struct View {
    pub path: PathBuf,
    map: BlockMap,
    /// The first and the newest layer of the capture that it shows.
    span: (SourceId, SourceId),
    _folded: Option<NewLayer>,
}

#[derive(Default)]
pub(crate) struct Views {
    /// Least recently used first.
    cache: Mutex<Vec<(Arc<View>, Instant)>>,
    /// Held while folding, so that many forks at once make one view.
    folding: Mutex<()>,
}

impl Views {
    fn cache(&self) -> MutexGuard<'_, Vec<(Arc<View>, Instant)>> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn touch(&self, view: &Arc<View>) {
        let mut cache = self.cache();
        cache.retain(|(other, _)| !Arc::ptr_eq(other, view));
        cache.push((view.clone(), Instant::now()));
        let excess = cache.len().saturating_sub(MAX_VIEWS);
        let evicted: Vec<_> = cache.drain(..excess).collect();
        drop((cache, evicted));
    }

    /// Lets go of views that have gone unused, or whose newest layer is gone.
    pub fn forget(&self, is_gone: impl Fn(SourceId) -> bool) {
        let stale =
            |(view, used): &mut (Arc<View>, Instant)| is_gone(view.span.1) || used.elapsed() > UNUSED_FOR;
        let evicted: Vec<_> = self.cache().extract_if(.., stale).collect();
        drop(evicted);
    }
}

impl Store {
    /// A file to map for `manifest`'s memory, and at most `patch_blocks` to write over it.
    pub async fn view(
        &self,
        manifest: Arc<Manifest>,
        patch_blocks: u64,
    ) -> Result<(Arc<View>, Option<Patch>)> {
        let store = self.clone();
        blocking(move || {
            let content = store.open_layers(&manifest.memory, &manifest.memory_layers)?;
            let mut folding = None;
            loop {
                let (view, blocks) = store.nearest_view(&manifest);
                if blocks.iter().map(|range| range.end - range.start).sum::<u64>() <= patch_blocks {
                    if view.span.0 != view.span.1 {
                        store.0.views.touch(&view);
                    }
                    return Ok((view, (!blocks.is_empty()).then_some(Patch { content, blocks })));
                }
                // Whoever held the lock may have made just the view that is needed.
                if folding.is_none() {
                    folding = Some(store.0.views.folding.lock());
                    continue;
                }
                let folded = NewLayer::create(
                    &store,
                    &store.directory().relative(&store.directory().state().join("views"))?,
                )?;
                sparse::clone(&File::open(&view.path)?, &folded.file)
                    .and_then(|_| content.copy_to(&blocks, &folded.file, 0))
                    .context("fold the memory into one file")?;
                let span = (view.span.0, manifest.memory_layers.last().map_or(0, |newest| newest.id));
                let view = Arc::new(View {
                    path: folded.location().into(),
                    map: content.map,
                    span,
                    _folded: Some(folded),
                });
                store.0.views.touch(&view);
                return Ok((view, None));
            }
        })
        .await
    }

    fn nearest_view(&self, manifest: &Manifest) -> (Arc<View>, Vec<std::ops::Range<u64>>) {
        let first = &manifest.memory_layers[0];
        let mut map = BlockMap::default();
        map.push(Extent { start: 0, count: manifest.shape.memory_blocks(), source: first.id, offset: 0 });
        let mut views = vec![Arc::new(View {
            path: self.path(&first.path),
            map,
            span: (first.id, first.id),
            _folded: None,
        })];
        views.extend(
            self.0.views.cache().iter().map(|(view, _)| view.clone()).filter(|view| view.span.0 == first.id),
        );
        let distances = views.into_iter().map(|view| (manifest.memory.changes_from(&view.map), view));
        let (blocks, view) = distances
            .min_by_key(|(blocks, _)| blocks.iter().map(|range| range.end - range.start).sum::<u64>())
            .expect("the first layer is always a candidate");
        (view, blocks)
    }

    /// Call it now and then.
    pub async fn forget_unused_views(&self) {
        let store = self.clone();
        let _ = tokio::task::spawn_blocking(move || store.0.views.forget(|_| false)).await;
    }
}
