//! From what a user calls an image to one that the daemon has.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use sandfork_api::{Code, CreateImage, Image};
use sandfork_client::Client;
use sandfork_oci::{Reference, short_hash};

use crate::output;

const POLL: Duration = Duration::from_millis(200);

#[derive(Args)]
pub struct ImageChoice {
    /// An image's id, a registry reference, or a path that starts with `/` or `.`; it is fetched if need be
    /// [default: Debian with Python]
    #[arg(long)]
    image: Option<String>,
}

impl ImageChoice {
    pub fn is_default(&self) -> bool {
        self.image.is_none()
    }

    pub async fn obtain(&self, client: &Client) -> Result<Option<Image>> {
        let Some(name) = &self.image else { return Ok(None) };
        if name == sandfork_api::INTERPRETER_IMAGE {
            return Ok(Some(Image { id: name.clone(), ..Image::default() }));
        }
        let known = client.images().await?.images;
        if let Some(image) = known.iter().find(|image| image.id == *name) {
            return Ok(Some(image.clone()));
        }
        let wanted = match name.starts_with(['/', '.']) {
            true => Wanted::path(name.as_ref(), None)?,
            false => Wanted::reference(name).context("no image has that id")?,
        };
        if let Some(image) = wanted.newest_among(known) {
            return Ok(Some(image));
        }
        match wanted.add(client).await {
            // Another caller's import, which this one has waited for.
            Err(error) if error.code() == Some(Code::NameTaken) => {
                Ok(Some(wanted.newest_among(client.images().await?.images).ok_or(error)?))
            }
            added => Ok(Some(added?)),
        }
    }
}

pub struct Wanted(pub CreateImage);

impl Wanted {
    pub fn reference(text: &str) -> Result<Self> {
        let reference: Reference = text.parse()?;
        let name = reference.repository.rsplit('/').next().unwrap_or_default();
        let label = format!("{name}-{}", reference.tag.as_deref().unwrap_or("pinned"));
        let full = reference.to_string();
        Ok(Self(CreateImage { id: make_id(&label, &full), r#ref: Some(full), ..CreateImage::default() }))
    }

    /// Its id changes with the file. That of a layout changes with its index.
    pub fn path(path: &Path, name: Option<String>) -> Result<Self> {
        let path = std::path::absolute(path)?;
        let text = path.to_str().with_context(|| format!("{} is not UTF-8", path.display()))?;
        let status = path.join("index.json").metadata().or_else(|_| path.metadata());
        let version = status.map(|file| (file.len(), file.ctime(), file.ctime_nsec())).ok();
        let label = path.file_name().unwrap_or_default().to_string_lossy();
        let id = make_id(&label, &format!("{:?}", (text, &name, version)));
        Ok(Self(CreateImage { id, r#ref: name, path: Some(text.into()), snapshot_id: None }))
    }

    fn newest_among(&self, images: Vec<Image>) -> Option<Image> {
        images.into_iter().rfind(|image| match &self.0.path {
            Some(_) => image.id == self.0.id,
            None => image.r#ref == self.0.r#ref,
        })
    }

    /// One that takes a while shows its progress.
    pub async fn add(&self, client: &Client) -> sandfork_client::Result<Image> {
        tokio::select! {
            added = client.add_image(&self.0) => added,
            never = self.show_progress(client) => never,
        }
    }

    async fn show_progress(&self, client: &Client) -> ! {
        tokio::time::sleep(POLL).await;
        match (&self.0.path, &self.0.r#ref) {
            (Some(path), _) => output::note(format_args!("importing {path}")),
            (None, Some(reference)) => output::note(format_args!("pulling {reference}")),
            (None, None) => {}
        }
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}");
        let bar = ProgressBar::new(0)
            .with_style(style.expect("a valid template"))
            .with_finish(ProgressFinish::AndClear);
        loop {
            if !bar.is_hidden()
                && let Ok(list) = client.images().await
                && let Some(import) =
                    list.imports.iter().find(|import| import.id == self.0.id && import.total_bytes > 0)
            {
                bar.set_length(import.total_bytes);
                bar.set_position(import.done_bytes);
            }
            tokio::time::sleep(POLL).await;
        }
    }
}

/// Readable, and the same for the same `source`.
fn make_id(label: &str, source: &str) -> String {
    let label = label.replace(|character: char| !character.is_ascii_alphanumeric(), "-");
    format!("{:.50}-{:.8}", label.trim_start_matches('-'), short_hash(source))
}
