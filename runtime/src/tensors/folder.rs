//! Which files of a folder hold its tensors. For a model's folder the choice is that of transformers.

use crate::error::{Error, Result};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub const CONFIG: &str = "config.json";
const INDEX_SUFFIX: &str = ".safetensors.index.json";

/// Tests of a file's name, the best first. The files that pass the first test that any passes are used. Saving one file
/// into a folder of shards leaves their index behind, so the file comes first.
const PREFERENCES: [fn(&str) -> bool; 5] = [
    |name| name == "model.safetensors",
    |name| name == "model.safetensors.index.json",
    |name| name.ends_with(INDEX_SUFFIX),
    |name| name.ends_with(".safetensors"),
    |name| name.ends_with(".npy") || name.ends_with(".npz"),
];

pub fn choose_files(folder: &Path) -> Result<Vec<PathBuf>> {
    if let Some(named) = named_in_config(folder) {
        return Ok(vec![named]);
    }
    let entries = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let paths: BTreeSet<PathBuf> = entries.map_err(|error| Error::read(folder, error))?;
    let chosen = PREFERENCES.into_iter().map(|is_wanted| matching(&paths, is_wanted)).find(|paths| !paths.is_empty());
    let chosen = chosen.ok_or_else(|| Error::read(folder, "the folder holds no .safetensors, .npy or .npz file"))?;

    for index in chosen.iter().filter(|path| lowercase_name(path).ends_with(INDEX_SUFFIX)) {
        let unsharded = index.with_extension("").with_extension("");
        if paths.contains(&unsharded) {
            let either = lowercase_name(index);
            let or = lowercase_name(&unsharded);
            return Err(Error::read(folder, format!("either {either} or {or} is stale; name the one to read")));
        }
    }
    Ok(chosen)
}

fn lowercase_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn matching(paths: &BTreeSet<PathBuf>, is_wanted: fn(&str) -> bool) -> Vec<PathBuf> {
    let mut matching = Vec::new();
    for path in paths {
        let name = lowercase_name(path);
        // macOS leaves a hidden `._NAME` beside each file on foreign disks.
        if is_wanted(&name) && !name.starts_with('.') {
            matching.push(path.clone());
        }
    }
    matching
}

/// The file that `config.json` names in the place of the usual ones, if it does.
fn named_in_config(folder: &Path) -> Option<PathBuf> {
    let bytes = std::fs::read(folder.join(CONFIG)).ok()?;
    let config: serde_json::Value = serde_json::from_str(&tg_ir::encoding::decode(&bytes).text).ok()?;
    Some(folder.join(Path::new(config.get("transformers_weights")?.as_str()?).file_name()?))
}
