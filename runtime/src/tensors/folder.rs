//! Which files of a folder hold its tensors. For a model's folder the choice is that of transformers.

use crate::error::{Error, Result};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub const CONFIG: &str = "config.json";
const INDEX: &str = ".safetensors.index.json";

pub fn choose(folder: &Path) -> Result<Vec<PathBuf>> {
    if let Some(named) = named_in_config(folder) {
        return Ok(vec![named]);
    }
    let entries = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let paths: BTreeSet<PathBuf> = entries.map_err(|error| Error::read(folder, error))?;
    // Saving one file into a folder of shards leaves their index behind, so the file comes first.
    let preferences: [fn(&str) -> bool; 5] = [
        |name| name == "model.safetensors",
        |name| name == "model.safetensors.index.json",
        |name| name.ends_with(INDEX),
        |name| name.ends_with(".safetensors"),
        |name| name.ends_with(".npy") || name.ends_with(".npz"),
    ];
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let matching = |wanted: fn(&str) -> bool| -> Vec<PathBuf> {
        // macOS leaves a hidden `._NAME` beside each file on foreign disks.
        paths.iter().filter(|path| wanted(&name(path)) && !name(path).starts_with('.')).cloned().collect()
    };
    let chosen = preferences.into_iter().map(matching).find(|paths| !paths.is_empty());
    let chosen = chosen.ok_or_else(|| Error::read(folder, "the folder holds no .safetensors, .npy or .npz file"))?;
    for index in chosen.iter().filter(|path| name(path).ends_with(INDEX)) {
        let whole = index.with_extension("").with_extension("");
        if paths.contains(&whole) {
            let cause = format!("either {} or {} is stale; name the one to read", name(index), name(&whole));
            return Err(Error::read(folder, cause));
        }
    }
    Ok(chosen)
}

/// The file that `config.json` names in the place of the usual ones, if it does.
fn named_in_config(folder: &Path) -> Option<PathBuf> {
    let bytes = std::fs::read(folder.join(CONFIG)).ok()?;
    let config: serde_json::Value = serde_json::from_str(&tg_ir::encoding::decode(&bytes).text).ok()?;
    Some(folder.join(Path::new(config.get("transformers_weights")?.as_str()?).file_name()?))
}
