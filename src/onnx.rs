//! An ONNX file and the weights that come with it. Files are mapped, and external ones opened when needed.

use crate::Error;
use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
pub use tg_frontend::onnx::ImportOptions;
use tg_frontend::onnx::{Bytes, ImportedModel, Weight, WeightData, import};
use tg_ir::module::Module;
use tg_ir::plan::Embedded;
use tg_runtime::{FileContents, Port, TensorSource, TensorView};

type RuntimeResult<T> = Result<T, tg_runtime::Error>;

pub fn is_onnx(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx"))
}

/// Lets the importer hold slices of the mapped model, with no copy.
struct MappedModel(Arc<FileContents>);

impl AsRef<[u8]> for MappedModel {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// The initializers of an ONNX model, in its own file or in external ones.
pub struct OnnxWeights {
    path: PathBuf,
    model: Arc<FileContents>,
    tensors: BTreeMap<String, Weight>,
    /// The external files by their locations, each opened when it is first read.
    external: BTreeMap<PathBuf, OnceLock<FileContents>>,
    /// As in a plan.
    pub embedded: Vec<Embedded>,
    pub optional_inputs: Vec<String>,
}

impl OnnxWeights {
    pub fn external_files(&self) -> impl Iterator<Item = PathBuf> {
        self.external.keys().map(|location| self.path.with_file_name(location))
    }

    fn external_contents(&self, location: &Path) -> RuntimeResult<&FileContents> {
        let file = &self.external[location];
        if let Some(contents) = file.get() {
            return Ok(contents);
        }
        let opened = open_external(&self.path, location)?;
        Ok(file.get_or_init(|| opened))
    }

    /// Whether any param's value is not among the embedded ones.
    pub fn has_unembedded(&self) -> bool {
        self.tensors.keys().any(|name| self.embedded.iter().all(|embedded| embedded.name != *name))
    }
}

impl fmt::Debug for OnnxWeights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} weights of {:?}", self.tensors.len(), self.path)
    }
}

pub fn open(path: &Path, options: &ImportOptions) -> Result<(Module, OnnxWeights), Error> {
    let model = Arc::new(FileContents::open(path)?);
    let read = |location: &Path, offset, length| {
        read_external(path, location, offset, length).map_err(|error| error.to_string())
    };
    let bytes = Bytes::from_owner(MappedModel(Arc::clone(&model)));
    let ImportedModel { module, weights, external, embedded, optional_inputs, .. } =
        import(&path.to_string_lossy(), bytes, options, &read)
            .map_err(|cause| Error::Onnx { path: path.into(), cause: cause.into() })?;
    let external = external.into_iter().map(|location| (location, OnceLock::new())).collect();
    let tensors = weights.into_iter().map(|weight| (weight.name.clone(), weight)).collect();
    Ok((module, OnnxWeights { path: path.into(), model, tensors, external, embedded, optional_inputs }))
}

/// A copy of some bytes of a file of external data, for the importer to fold.
fn read_external(model: &Path, location: &Path, offset: u64, length: u64) -> RuntimeResult<Vec<u8>> {
    let contents = open_external(model, location)?;
    Ok(byte_range(&contents, &model.with_file_name(location), offset, length)?.into())
}

fn unreadable(path: &Path, cause: impl fmt::Display) -> tg_runtime::Error {
    tg_runtime::Error::Read { path: path.into(), cause: cause.to_string() }
}

/// Opens a file of external data. A link may lead into the folder of the model's name or, as in a download cache, into that of the file it links to.
fn open_external(model: &Path, location: &Path) -> RuntimeResult<FileContents> {
    let path = model.with_file_name(location);
    let target =
        path.canonicalize().map_err(|cause| unreadable(&path, format!("the model's weights are there: {cause}")))?;
    let folders = [model.with_file_name(".").canonicalize(), model.canonicalize().map(|file| file.with_file_name(""))];
    if !folders.iter().flatten().any(|folder| target.starts_with(folder)) {
        return Err(unreadable(&path, format!("it links to {target:?}, which is outside the model's folder")));
    }
    if !target.is_file() {
        return Err(unreadable(&path, "the model's weights are there, but it is not a file"));
    }
    FileContents::open(&path)
}

fn byte_range<'a>(contents: &'a FileContents, path: &Path, offset: u64, length: u64) -> RuntimeResult<&'a [u8]> {
    let end = offset.saturating_add(length);
    match contents.get(offset as usize..end as usize) {
        Some(bytes) => Ok(bytes),
        None => {
            Err(unreadable(path, format!("it is truncated: it has {} bytes and needs at least {end}", contents.len())))
        }
    }
}

impl TensorSource for OnnxWeights {
    fn names(&self) -> Vec<&str> {
        self.tensors.keys().map(String::as_str).collect()
    }

    fn find(&self, port: &Port) -> RuntimeResult<Option<TensorView<'_>>> {
        let Some(Weight { ty, data, .. }) = self.tensors.get(&port.name) else { return Ok(None) };
        let (contents, bytes): (&FileContents, &[u8]) = match data {
            WeightData::Inline(bytes) => (&self.model, bytes),
            WeightData::External { location, offset } => {
                let contents = self.external_contents(location)?;
                (contents, byte_range(contents, &self.path.with_file_name(location), *offset, ty.bytes().0)?)
            }
        };
        Ok(Some(TensorView::within(contents, ty, bytes)))
    }
}
