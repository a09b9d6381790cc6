//! A plan that is loaded on its devices.

use crate::model::Model;
use crate::tensors::{Array, BorrowedTensors, Description, FirstOf, GivenTensors, Memory, bytes_at, describe};
use crate::work::detached;
use pyo3::prelude::*;
use std::path::PathBuf;
use std::sync::Mutex;
use tg::cli::bindings::message;
use tg::runtime::{self, Options, Plan, Port, TensorFiles, TensorSource};

/// Calls from several threads take turns.
#[pyclass(module = "tg._native", frozen)]
pub struct Session {
    session: Mutex<runtime::Session>,
    /// A child of `fork` has none of the devices' threads.
    process: u32,
}

impl Session {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut runtime::Session) -> Result<T, String> + Send,
    ) -> PyResult<T> {
        detached(py, || {
            if std::process::id() != self.process {
                return Err(
                    "this plan was loaded before the process forked; load it in the process that calls it".into()
                );
            }
            work(&mut *self.session.lock().map_err(|_| "an earlier call failed; load the plan again")?)
        })
    }
}

#[pymethods]
impl Session {
    #[staticmethod]
    fn is_plan(py: Python<'_>, bytes: &[u8]) -> bool {
        py.detach(|| Plan::from_bytes(bytes).is_ok())
    }

    /// A tensor comes from `weights`, else from `files`, else from `defaults`, and else from the model's own weights.
    #[staticmethod]
    fn load(
        py: Python<'_>,
        plan: &[u8],
        model: &Model,
        weights: GivenTensors,
        files: Vec<PathBuf>,
        defaults: GivenTensors,
        oversubscribe: bool,
    ) -> PyResult<Self> {
        detached(py, || {
            // SAFETY: the package holds the tensors until this returns.
            let (weights, defaults) = unsafe { (BorrowedTensors::new(&weights)?, BorrowedTensors::new(&defaults)?) };
            let files = TensorFiles::open(&files).map_err(message)?;
            let own = model.0.model.weights();
            let mut sources: Vec<&dyn TensorSource> = vec![&weights, &files, &defaults];
            sources.extend(own.as_deref());
            let plan = Plan::from_bytes(plan).map_err(|error| error.to_string())?;
            let options = Options { oversubscribe, ..Options::default() };
            let session = runtime::Session::load(plan, &FirstOf(sources), &options).map_err(message)?;
            Ok(Self { session: Mutex::new(session), process: std::process::id() })
        })
    }

    /// The name, the inputs and the outputs of each.
    #[allow(clippy::type_complexity)]
    fn entries(&self, py: Python<'_>) -> PyResult<Vec<(String, Vec<Description>, Vec<Description>)>> {
        let all = |ports: &[Port]| ports.iter().map(|port| describe(&port.name, &port.ty)).collect();
        self.with(py, |session| {
            Ok(session
                .plan()
                .entries
                .iter()
                .map(|entry| (entry.name.clone(), all(&entry.inputs), all(&entry.outputs)))
                .collect())
        })
    }

    fn take_notes(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.with(py, |session| Ok(session.take_notes().iter().map(ToString::to_string).collect()))
    }

    fn call(&self, py: Python<'_>, entry: &str, inputs: Vec<Memory>) -> PyResult<Vec<Array>> {
        self.with(py, |session| {
            // SAFETY: the package holds the tensors until this returns.
            let inputs: Vec<&[u8]> = inputs.into_iter().map(|memory| unsafe { bytes_at(memory) }).collect();
            let outputs = session.call_in_place(entry, &inputs).map_err(message)?;
            Ok(outputs.into_iter().map(|(_, tensor)| Array(tensor)).collect())
        })
    }

    fn stored(&self, py: Python<'_>, name: &str) -> PyResult<Array> {
        self.with(py, |session| session.stored(name).map(Array).map_err(message))
    }

    fn store(&self, py: Python<'_>, tensors: GivenTensors) -> PyResult<()> {
        // SAFETY: the package holds the tensors until this returns.
        self.with(py, |session| session.store(&unsafe { BorrowedTensors::new(&tensors) }?).map_err(message))
    }
}
