//! The files that a run starts from.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::Options;

pub struct Inputs {
    pub sandfork: PathBuf,
    pub bare_agent: Vec<u8>,
    /// Holds the run's own directory.
    pub parent: PathBuf,
    pub guest: PathBuf,
    pub image: PathBuf,
    /// What peers need, kept between runs.
    pub cache: PathBuf,
}

impl Inputs {
    pub fn find(options: &Options) -> Result<Self> {
        let program = env::current_exe().context("cannot find this program")?;
        let target = program.ancestors().nth(2).context("this program is not in target/release")?;
        let built = |name: &str| {
            let path = target.join(name);
            ensure!(path.is_file(), "{} is missing; `cargo xtask bench --prepare` builds it", path.display());
            Ok(path)
        };
        let (sandfork, agent) =
            (built("release/sandfork")?, built("x86_64-unknown-linux-gnu/agent/bare-agent")?);

        let parent = std::path::absolute(options.dir.clone().unwrap_or_else(|| target.join("test-data")))?;
        let installed = env::var_os("SANDFORK_DATA_DIR").map(|dir| Path::new(&dir).join("guest"));
        let guest =
            options.guest.clone().or(installed.filter(|dir| dir.join(sandfork_image::RECORD_FILE).exists()));
        let guest = guest.unwrap_or_else(|| parent.join("base/guest"));
        let image = sandfork_image::prepare_base(&guest, &note)?.image;
        Ok(Self { sandfork, bare_agent: fs::read(agent)?, parent, guest, image, cache: target.join("bench") })
    }
}

pub fn note(step: &str) {
    eprintln!("bench: {step}");
}

/// Gives `target` the immutable files below `source`. As hard links they also share the page cache.
pub fn share(source: &Path, target: &Path) -> Result<()> {
    fs::create_dir_all(target).with_context(|| format!("cannot create {}", target.display()))?;
    for entry in fs::read_dir(source).with_context(|| format!("cannot read {}", source.display()))? {
        let entry = entry?;
        let (from, to) = (entry.path(), target.join(entry.file_name()));
        if entry.file_type()?.is_dir() {
            share(&from, &to)?;
        } else if fs::hard_link(&from, &to).is_err() {
            fs::copy(&from, &to).with_context(|| format!("cannot copy {}", from.display()))?;
        }
    }
    Ok(())
}
