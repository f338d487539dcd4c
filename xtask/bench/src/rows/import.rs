//! OCI images, from a layout on the same disk.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use sandfork_api::CreateImage;
use sandfork_oci::Digest;
use serde_json::{Value, json};

use super::Findings;
use super::files::peak_mib;
use crate::bench::Bench;
use crate::finding::{Finding, interleave, time};
use crate::tether;

/// Each layer is a gzipped tar of this much content.
const LAYER_MIB: usize = 128;
/// A few large files hold most of an image's bytes, and small ones are most of its files.
const FILE_SIZES: [(usize, usize); 4] = [(2, 32 << 20), (40, 1 << 20), (256, 64 << 10), (2048, 4 << 10)];
/// Two queues, the decoder, and the tree of names.
const MEMORY_GROWTH_MIB: f64 = 64.0;

pub async fn against_tar(bench: &Bench) -> Findings {
    let (daemon, count) = (bench.daemon(), bench.load(16, 1));
    let (layout, target) = (bench.path("layout"), bench.path("extracted"));
    let layers = make_layout(&layout, count)?;
    let request = CreateImage {
        id: "bench".into(),
        path: Some(layout.display().to_string()),
        ..CreateImage::default()
    };
    let extract = async || {
        for layer in &layers {
            let status = tether::command(Path::new("tar"))
                .arg("-C")
                .arg(&target)
                .arg("-xf")
                .arg(layer)
                .status()
                .await?;
            ensure!(status.success(), "tar failed: {status}");
        }
        Ok(())
    };
    let flush = || anyhow::Ok(rustix::fs::syncfs(File::open(&layout)?)?);
    let round = async || {
        fs::create_dir(&target)?;
        flush()?;
        let tar = time(extract()).await?;
        fs::remove_dir_all(&target)?;
        flush()?;
        fs::write(daemon.proc_path("clear_refs"), "5")?;
        let before = peak_mib(daemon)?;
        let ours = time(async { Ok(daemon.client().add_image(&request).await?) }).await?;
        let peak = peak_mib(daemon)?;
        daemon.client().delete_image(&request.id).await?;
        Ok([ours, tar, peak, before])
    };
    let [ours, tar, peak, before] = interleave(bench.rounds(2), round).await?;
    fs::remove_dir_all(&layout)?;
    let import = Finding::new(format!("OCI import of {} MiB", count * LAYER_MIB), ours, "tar -x", tar);
    let memory = Finding::new("The daemon's peak memory during it", peak, "its size before", before);
    Ok(vec![
        import.at_most(1.5).note("verified and synced, which tar's files are not".into()),
        memory.in_mib().at_most(1.0).plus(MEMORY_GROWTH_MIB),
    ])
}

/// Returns the layers' files.
fn make_layout(layout: &Path, count: usize) -> Result<Vec<PathBuf>> {
    fs::create_dir_all(layout.join("blobs/sha256"))?;
    let store = |content: &[u8]| -> Result<(Value, PathBuf)> {
        let digest = Digest::of(content).to_string();
        let path = layout.join("blobs").join(digest.replace(':', "/"));
        fs::write(&path, content)?;
        Ok((json!({ "digest": digest, "size": content.len() }), path))
    };
    // Machine code and text, which compress as those of a real image do.
    let sample = fs::read(std::env::current_exe()?)?;
    let sample = sample.repeat((LAYER_MIB << 20).div_ceil(sample.len()));
    let layer = |number| store(&make_layer(number, &sample)?);
    let (descriptors, paths): (Vec<_>, Vec<_>) = (0..count).map(layer).collect::<Result<_>>()?;
    let (config, _) = store(json!({ "os": "linux", "architecture": "amd64" }).to_string().as_bytes())?;
    let (manifest, _) = store(json!({ "config": config, "layers": descriptors }).to_string().as_bytes())?;
    fs::write(layout.join("index.json"), json!({ "manifests": [manifest] }).to_string())?;
    Ok(paths)
}

fn make_layer(number: usize, mut content: &[u8]) -> Result<Vec<u8>> {
    let mut tar = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::new(2)));
    let sizes = FILE_SIZES.iter().flat_map(|&(count, size)| std::iter::repeat_n(size as u64, count));
    for (index, size) in sizes.enumerate() {
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        tar.append_data(
            &mut header,
            format!("{number}/{}/{index}", index / 32),
            content.by_ref().take(size),
        )?;
    }
    Ok(tar.into_inner()?.finish()?)
}
