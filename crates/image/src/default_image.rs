//! The root file system that a sandbox gets when it names no image.

use anyhow::Result;

use crate::bootstrap::Recipe;
use crate::directory::Directory;
use crate::{Progress, erofs};

pub(crate) const RECIPE: Recipe = Recipe {
    name: "image",
    variant: "minbase",
    packages: "ca-certificates,curl,git,iproute2,kmod,less,netbase,procps,python-is-python3,python3,\
               python3-pip,python3-venv,sudo,unzip,xz-utils",
    hook: "customize",
    script: include_str!("../recipes/image.sh"),
};

/// Stores the image that `recipe` makes, and returns its name.
pub(crate) fn build(recipe: &Recipe, directory: &Directory, progress: Progress) -> Result<String> {
    let draft = directory.draft()?;
    recipe.run(progress, |tar| {
        let mut writer = erofs::Writer::new(draft.as_file());
        writer.append_tar(tar)?;
        writer.finish()
    })?;
    directory.publish(draft, "image", ".erofs")
}
