//! Meshes and pins, whether the source or the command line gives them.

use crate::diagnostics::suggestion;
use crate::limits;
use crate::source::Source;
use crate::syntax::{self, ast};
use tg_ir::graph::{Node, Origin};
use tg_ir::ids::{AxisId, FileId};
use tg_ir::layout::{MeshAxis, Pin};
use tg_ir::module::{Module, ModuleMesh};
use tg_ir::op::Op;
use tg_ir::types::TensorType;
use wildmatch::WildMatch;

/// Why a mesh or a pin was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, miette::Diagnostic)]
pub enum PinError {
    #[error("a mesh is written like `data=2,model=4`")]
    MeshSyntax,
    #[error("`{0}` cannot name a mesh axis")]
    AxisName(String),
    #[error("the mesh axis `{0}` appears twice")]
    RepeatedAxis(String),
    #[error("the size of the mesh axis `{name}` must be at least 1, not {size}")]
    AxisSize { name: String, size: i64 },
    #[error("the mesh has too many devices: the limit is {}", limits::DEVICES)]
    TooManyDevices,
    #[error("it differs from the mesh declared at {0}")]
    OtherMesh(String),
    #[error("the module is partitioned already")]
    Partitioned,
    #[error("a pin is written like `NAME_GLOB=[_,model]`")]
    PinSyntax,
    #[error("the pin names the axis `{0}`, but no mesh is declared")]
    NoMesh(String),
    #[error("the mesh has no axis `{name}`{}", hint(.help))]
    UnknownAxis { name: String, help: Option<String> },
    #[error("a pin cannot name the axis `pipeline`, which holds the pipeline's stages")]
    Pipeline,
    #[error("the pin has {parts} part(s), but {name} is {ty}, which has {} dimension(s)", .ty.rank())]
    Rank { name: String, ty: TensorType, parts: usize },
    #[error("the pin conflicts with another pin of {0}")]
    Conflict(String),
    #[error("no param, state, input or output matches `{glob}`{}", hint(.help))]
    NoMatch { glob: String, help: Option<String> },
    #[error("{flag}: {cause}")]
    Flag { flag: String, cause: Box<PinError> },
}

fn hint(help: &Option<String>) -> String {
    help.as_ref().map_or(String::new(), |help| format!("; {help}"))
}

/// Appends an axis to a mesh.
pub(crate) fn add_axis(axes: &mut Vec<MeshAxis>, name: &str, size: i64) -> Result<(), PinError> {
    let is_word =
        name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if !is_word || name == "_" {
        return Err(PinError::AxisName(name.into()));
    }
    if axes.iter().any(|axis| axis.name == name) {
        return Err(PinError::RepeatedAxis(name.into()));
    }
    if size < 1 {
        return Err(PinError::AxisSize { name: name.into(), size });
    }
    if axes.iter().fold(size as u64, |devices, axis| devices.saturating_mul(axis.size as u64)) > limits::DEVICES {
        return Err(PinError::TooManyDevices);
    }
    axes.push(MeshAxis { name: name.into(), size: size as usize });
    Ok(())
}

/// Looks up the axes that `pin` names.
pub(crate) fn resolve(pin: &ast::Pin<'_>, mesh: Option<&[MeshAxis]>) -> Result<Pin, PinError> {
    let mut used = Vec::new();
    let mut find = |name: &ast::Name<'_>| {
        let name = name.text;
        let axes = mesh.ok_or_else(|| PinError::NoMesh(name.into()))?;
        let number = axes.iter().position(|axis| axis.name == name).ok_or_else(|| PinError::UnknownAxis {
            name: name.into(),
            help: suggestion(name, axes.iter().map(|axis| axis.name.as_str())),
        })?;
        if name == "pipeline" {
            return Err(PinError::Pipeline);
        }
        if used.contains(&number) {
            return Err(PinError::RepeatedAxis(name.into()));
        }
        used.push(number);
        Ok(AxisId::new(number))
    };
    let dims = pin.dims.iter().map(|part| part.as_ref().map(|names| names.iter().map(&mut find).collect()).transpose());
    Ok(Pin { dims: dims.collect::<Result<_, _>>()? })
}

/// The pin that asks for all that `pin` and `earlier` ask of the tensor `name`.
pub(crate) fn combine(pin: &Pin, earlier: Option<&Pin>, name: &str, ty: &TensorType) -> Result<Pin, PinError> {
    if pin.dims.len() != ty.rank() {
        return Err(PinError::Rank { name: name.into(), ty: ty.clone(), parts: pin.dims.len() });
    }
    let Some(earlier) = earlier else { return Ok(pin.clone()) };
    let pairs = || pin.dims.iter().zip(&earlier.dims);
    let dims: Vec<_> = pairs().map(|(a, b)| a.as_ref().or(b.as_ref()).cloned()).collect();
    let mut axes: Vec<_> = dims.iter().flatten().flatten().collect();
    axes.sort();
    if pairs().any(|(a, b)| a.is_some() && b.is_some() && a != b) || axes.windows(2).any(|pair| pair[0] == pair[1]) {
        return Err(PinError::Conflict(name.into()));
    }
    Ok(Pin { dims })
}

/// Applies `--mesh data=2,model=4` and each `--pin 'NAME_GLOB=[_,model]'`. A glob, with `*` and `?`, is matched against
/// the whole dotted names of params, state, inputs and outputs.
pub fn pin_from_outside(module: &mut Module, mesh: Option<&str>, pins: &[String]) -> Result<(), PinError> {
    let blame = |flag: String| move |cause| PinError::Flag { flag, cause: Box::new(cause) };
    if let Some(text) = mesh {
        declare_mesh(module, text).map_err(blame(format!("--mesh {text}")))?;
    }
    pins.iter().try_for_each(|text| apply_pin(module, text).map_err(blame(format!("--pin '{text}'"))))
}

fn declare_mesh(module: &mut Module, text: &str) -> Result<(), PinError> {
    let mut axes = Vec::new();
    for part in text.split(',') {
        let (name, size) = part.split_once('=').ok_or(PinError::MeshSyntax)?;
        add_axis(&mut axes, name.trim(), size.trim().parse().map_err(|_| PinError::MeshSyntax)?)?;
    }
    match &module.mesh {
        Some(ModuleMesh::Placed(_)) => Err(PinError::Partitioned),
        Some(ModuleMesh::Declared { axes: declared, .. }) if *declared == axes => Ok(()),
        Some(ModuleMesh::Declared { origin, .. }) => Err(PinError::OtherMesh(module.locate(*origin))),
        None => {
            let origin = Origin { file: FileId::new(module.files.len()), line: 1 };
            module.files.push("--mesh".into());
            module.mesh = Some(ModuleMesh::Declared { axes, origin });
            Ok(())
        }
    }
}

fn apply_pin(module: &mut Module, text: &str) -> Result<(), PinError> {
    let (glob, layout) = text.rsplit_once('=').ok_or(PinError::PinSyntax)?;
    let axes = match &module.mesh {
        Some(ModuleMesh::Placed(_)) => return Err(PinError::Partitioned),
        Some(ModuleMesh::Declared { axes, .. }) => Some(axes.as_slice()),
        None => None,
    };
    let source = Source::new("--pin", layout);
    let arena = ast::Arena::new();
    let pin = resolve(&syntax::pin(&arena, &source).map_err(|_| PinError::PinSyntax)?, axes)?;
    let glob = glob.trim();
    let pattern = WildMatch::new(glob);
    let stored = module.storage.iter().map(|stored| stored.name.as_str());
    let inputs = module.entries.iter().flat_map(|entry| &entry.inputs).map(|input| input.name.as_str());
    let outputs = module.entries.iter().flat_map(|entry| &entry.outputs).map(|output| output.0.as_str());
    let names = stored.chain(inputs).chain(outputs);
    if !names.clone().any(|name| pattern.matches(name)) {
        return Err(PinError::NoMatch { glob: glob.into(), help: suggestion(glob, names) });
    }
    let files = &module.files;
    let pinned = |name: &str, origin: Origin, ty: &TensorType, earlier: Option<&Pin>| {
        combine(&pin, earlier, &format!("`{name}` ({})", origin.locate(files)), ty)
    };
    for stored in module.storage.iter_mut().filter(|stored| pattern.matches(&stored.name)) {
        stored.pin = Some(pinned(&stored.name, stored.origin, &stored.ty, stored.pin.as_ref())?);
    }
    for entry in &mut module.entries {
        for input in entry.inputs.iter_mut().filter(|input| pattern.matches(&input.name)) {
            input.pin = Some(pinned(&input.name, input.origin, &input.ty, input.pin.as_ref())?);
        }
        for (name, value) in entry.outputs.iter_mut().filter(|output| pattern.matches(&output.0)) {
            let node = &entry.graph[*value];
            let earlier = if let Op::Pin(earlier) = &node.op { Some(earlier) } else { None };
            let both = pinned(name, node.origin, &node.ty, earlier)?;
            if earlier != Some(&both) {
                *value = entry.graph.push(Node::new(Op::Pin(both), [*value], node.ty.clone(), node.origin));
                entry.graph.name(*value, name.as_str().into());
            }
        }
    }
    Ok(())
}
