//! The code interpreter's image. It is built on first use, and each of its templates is captured with the
//! interpreter running and its libraries loaded, so it is warm in every size.

use std::sync::{Arc, LazyLock};

use sandfork_api::{CreateSandbox, INTERPRETER_IMAGE, Result};
use sandfork_store::ImageRecord;

use super::Image;
use crate::errors::Coded;
use crate::host::Host;
use crate::{Core, Progress};

const SHELF: &str = "guest";

/// Relative to the data directory.
pub static ROOT: LazyLock<String> =
    LazyLock::new(|| format!("{SHELF}/{}", sandfork_image::interpreter_file()));

pub fn find(id: &str) -> Option<Arc<Image>> {
    (id == INTERPRETER_IMAGE).then(|| {
        Arc::new(Image {
            record: ImageRecord { id: id.into(), root: ROOT.clone(), ..ImageRecord::default() },
            warm: None,
        })
    })
}

/// If `root` is the interpreter's, builds it if need be, and returns the script that warms its template.
pub async fn provide(host: &Host, root: &str, progress: &Progress) -> anyhow::Result<Option<String>> {
    if root != *ROOT {
        return Ok(None);
    }
    let (shelf, progress) = (host.store.path(SHELF), progress.clone());
    tokio::task::spawn_blocking(move || sandfork_image::prepare_interpreter(&shelf, &*progress)).await??;
    Ok(Some(crate::guest::interpreter_preload()))
}

impl Core {
    /// Does now what the first sandbox of the interpreter's image would wait for.
    pub async fn prepare_interpreter(&self, progress: Progress) -> Result<()> {
        provide(&self.0.host, &ROOT, &progress).await.internal("prepare the interpreter")?;
        progress("code-interpreter: loading its libraries in a guest");
        let image = self.0.images.find(Some(INTERPRETER_IMAGE))?;
        self.template(&image, image.shape(&self.0.config, &CreateSandbox::default())?).await.map(drop)
    }
}
