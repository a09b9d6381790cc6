//! A Hugging Face folder, or its `config.json` alone. Its `model_type` names the built-in family that reads the rest.

use crate::Error;
use crate::files::read_text;
use serde_json::Value;
use std::path::{Path, PathBuf};
use tg_frontend::Checkpoint;
use tg_frontend::models::{BuiltInFile, FAMILIES};
use tg_runtime::{DType, Port, Role, TensorFiles, TensorSource, TensorType, TensorView};

const CONFIG: &str = "config.json";
/// The files of weights, or their index, have this in their names.
const WEIGHTS_MARK: &str = ".safetensors";

pub struct ModelFolder {
    pub config: Value,
    pub config_path: PathBuf,
    pub weights: Option<FolderWeights>,
}

/// Planning needs no weights, so a fault in their files is told only when one is wanted.
pub struct FolderWeights {
    pub folder: PathBuf,
    files: Option<TensorFiles>,
}

pub fn is_model_folder(path: &Path) -> bool {
    path.is_dir() || path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
}

/// A file of a folder that holds one JSON object.
pub fn read_settings(path: &Path) -> Result<Value, Error> {
    let refuse = |cause: String| Error::Folder { path: path.into(), cause };
    let text = read_text(path, "a JSON file")?;
    let settings: Value = serde_json::from_str(&text).map_err(|error| refuse(format!("it is not JSON: {error}")))?;
    if settings.is_object() { Ok(settings) } else { Err(refuse("it holds no JSON object".into())) }
}

impl ModelFolder {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let config_path = if path.is_dir() { path.join(CONFIG) } else { path.into() };
        let mut entries = path.read_dir().into_iter().flatten().flatten();
        let has_weights = entries.any(|entry| entry.file_name().to_string_lossy().contains(WEIGHTS_MARK));
        let weights = has_weights.then(|| FolderWeights { folder: path.into(), files: TensorFiles::open([path]).ok() });
        Ok(Self { config: read_settings(&config_path)?, config_path, weights })
    }

    pub fn family(&self) -> Result<&'static BuiltInFile, Error> {
        let model_type = &self.config["model_type"];
        FAMILIES.iter().find(|family| *model_type == family.name).ok_or_else(|| {
            let known = FAMILIES.map(|family| family.name).join(", ");
            let found = if model_type.is_null() {
                "it has no model_type".into()
            } else {
                format!("the model_type {model_type} is unknown")
            };
            Error::Folder { path: self.config_path.clone(), cause: format!("{found}; the families are {known}") }
        })
    }
}

impl TensorSource for FolderWeights {
    fn names(&self) -> Vec<&str> {
        self.files.as_ref().map_or(Vec::new(), TensorFiles::names)
    }

    fn find(&self, port: &Port) -> Result<Option<TensorView<'_>>, tg_runtime::Error> {
        match &self.files {
            Some(files) => files.find(port),
            None => TensorFiles::open([&self.folder]).map(|_| None),
        }
    }
}

impl Checkpoint for FolderWeights {
    fn tensor_names(&self) -> Vec<&str> {
        self.names()
    }

    /// A tensor that cannot be read counts as different, so that it is wanted and its fault is told.
    fn are_equal(&self, first: &str, second: &str) -> bool {
        let read = |name| self.files.as_ref()?.as_stored(Role::Weights, name).ok();
        read(first).is_some_and(|first| Some(first) == read(second))
    }

    fn main_dtype(&self) -> Option<DType> {
        let files = self.files.as_ref()?;
        let types = files.names().into_iter().map(|name| files.stored_type(name));
        types.max_by_key(TensorType::elements).map(|ty| ty.dtype)
    }
}

impl std::fmt::Debug for FolderWeights {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.folder.fmt(f)
    }
}
