//! Debian's cloud kernel, its modules, and the drivers that the initrd needs.

use std::collections::BTreeMap;
use std::io::{self, Read};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::bootstrap::Recipe;
use crate::directory::Directory;
use crate::{Progress, erofs, initrd};

/// The packages are unpacked and not installed. All but the first are tools for the script.
pub(crate) const RECIPE: Recipe = Recipe {
    name: "kernel",
    variant: "extract",
    packages: "linux-image-cloud-amd64,base-files,coreutils,dash,kmod,tar,xz-utils,zstd",
    hook: "extract",
    script: include_str!("../recipes/kernel.sh"),
};

#[derive(Deserialize, Serialize)]
pub(crate) struct Files {
    pub kernel: String,
    pub drivers: String,
    pub modules: String,
}

pub(crate) fn build(directory: &Directory, progress: Progress) -> Result<Files> {
    let (kernel, modules, drivers) = RECIPE.run(progress, |tar| {
        let (mut kernel, mut modules, mut drivers) = (None, None, BTreeMap::new());
        for entry in tar::Archive::new(tar).entries()? {
            let mut entry = entry?;
            let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            match path.strip_prefix("./out/") {
                Some("vmlinux") => {
                    io::copy(&mut entry, kernel.insert(directory.draft()?))?;
                }
                Some("modules.tar") => {
                    let mut writer = erofs::Writer::new(modules.insert(directory.draft()?).as_file());
                    writer.append_tar(entry)?;
                    writer.finish()?;
                }
                Some(name) if name.ends_with(".ko") => {
                    entry.read_to_end(drivers.entry(name.to_owned()).or_default())?;
                }
                _ => {}
            }
        }
        ensure!(!drivers.is_empty(), "the recipe made no drivers");
        let kernel = kernel.context("the recipe made no vmlinux")?;
        Ok((kernel, modules.context("the recipe made no modules.tar")?, drivers))
    })?;
    Ok(Files {
        kernel: directory.publish(kernel, "kernel", "")?,
        drivers: initrd::store_drivers(directory, &drivers)?,
        modules: directory.publish(modules, "modules", ".erofs")?,
    })
}
