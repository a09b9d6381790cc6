//! A user's folder of models and tensors, in which commands run.

use crate::harness::{failure, file, stdout, tg};
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use tempfile::TempDir;
use tg::runtime::{DType, OutputFile, Role, Scalar, Tensor, TensorFiles, TensorType};

pub struct Folder(TempDir);

pub fn tensor(dtype: DType, shape: &[u64], values: &[f64]) -> Tensor {
    let ty = TensorType::new(dtype, shape);
    assert_eq!(ty.elements(), values.len() as u64);
    Tensor::from_scalars(ty, values.iter().map(|&value| Scalar::Float(value).cast(dtype)))
}

pub fn floats(values: &[f64]) -> Tensor {
    tensor(DType::F32, &[values.len() as u64], values)
}

pub fn integers(values: &[f64]) -> Tensor {
    tensor(DType::I32, &[values.len() as u64], values)
}

pub fn numbers(tensor: &Tensor) -> Vec<f64> {
    tensor.scalars().map(Scalar::as_f64).collect()
}

impl Folder {
    /// A folder with `model.tg`.
    pub fn with_model(source: &str) -> Self {
        let folder = Self(TempDir::new().unwrap());
        folder.write("model.tg", source);
        folder
    }

    /// A folder of the tiny ONNX models that the frontend's tests use.
    pub fn with_onnx_models() -> Self {
        let folder = Self(TempDir::new().unwrap());
        let mut python = Command::new(std::env::var("TG_PYTHON").unwrap_or("python3".into()));
        stdout(python.arg("-B").arg(file("frontend/tests/onnx/models.py")).arg(folder.path()).output().unwrap());
        folder
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn at(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.at(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.at(name)).unwrap()
    }

    pub fn write_tensors<const N: usize>(&self, name: &str, tensors: [(&str, Tensor); N]) {
        let tensors = tensors.map(|(name, tensor)| (name.to_owned(), tensor));
        OutputFile::new(&self.at(name), N).unwrap().write(&tensors).unwrap();
    }

    pub fn tensor(&self, file: &str, name: &str) -> Tensor {
        TensorFiles::open([self.at(file)]).unwrap().as_stored(Role::Inputs, name).unwrap()
    }

    /// The contents of every file below the folder.
    pub fn contents(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let mut files = BTreeMap::new();
        let mut folders = vec![self.path().to_owned()];
        while let Some(folder) = folders.pop() {
            for entry in folder.read_dir().unwrap().map(Result::unwrap) {
                if entry.file_type().unwrap().is_dir() {
                    folders.push(entry.path());
                } else if let Ok(bytes) = fs::read(entry.path()) {
                    files.insert(entry.path(), bytes);
                }
            }
        }
        files
    }

    pub fn tg(&self, arguments: &str) -> Output {
        tg(self.path(), arguments)
    }

    /// What a command that must succeed prints.
    #[track_caller]
    pub fn succeed(&self, arguments: &str) -> String {
        stdout(self.tg(arguments))
    }

    /// The elements of one output of `tg run`.
    #[track_caller]
    pub fn output(&self, arguments: &str, name: &str) -> Vec<f64> {
        self.succeed(&format!("run {arguments} -o out.safetensors"));
        numbers(&self.tensor("out.safetensors", name))
    }

    /// Checks that a command fails with this `status`, names its `cause`, and changes no file.
    #[track_caller]
    pub fn refuse(&self, arguments: &str, status: i32, cause: &str) {
        let before = self.contents();
        let output = self.tg(arguments);
        assert!(!output.status.success(), "`tg {arguments}` succeeded");
        let message = failure(output, status);
        assert!(message.contains(cause), "`tg {arguments}` says: {message}");
        assert!(self.contents() == before, "`tg {arguments}` changed a file");
    }
}
