//! The default image, with IPython, numpy, pandas and matplotlib added.

use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result};

use crate::bootstrap::Recipe;
use crate::directory::Directory;
use crate::{Progress, default_image};

/// munkres stands in for scipy, which a font library would otherwise bring.
const PACKAGES: &str =
    "libopenblas0-pthread,python3-ipython,python3-matplotlib,python3-munkres,python3-numpy,python3-pandas";

static RECIPE: LazyLock<Recipe> = LazyLock::new(|| {
    let base = default_image::RECIPE;
    Recipe {
        name: "code-interpreter",
        packages: format!("{},{PACKAGES}", base.packages).leak(),
        script: format!("{}\n{}", base.script, include_str!("../recipes/interpreter.sh")).leak(),
        ..base
    }
});

/// Its name in the guest's directory, which is known before it is built.
pub fn interpreter_file() -> String {
    format!("image-interpreter-{}.erofs", RECIPE.fingerprint())
}

/// Builds it, unless `dir` has it.
pub fn prepare_interpreter(dir: &Path, progress: Progress) -> Result<()> {
    let name = interpreter_file();
    let build = || {
        if dir.join(&name).is_file() {
            return Ok(());
        }
        let directory = Directory::lock(dir, progress)?;
        if dir.join(&name).is_file() {
            return Ok(());
        }
        let by_content = default_image::build(&RECIPE, &directory, progress)?;
        std::fs::rename(dir.join(by_content), dir.join(&name))?;
        anyhow::Ok(std::fs::File::open(dir)?.sync_all()?)
    };
    build().context("cannot build the code interpreter's image")
}
