//! Meshes and pins (sharding constraints), whether the source or the command line gives them.

use crate::diagnostics::suggestion;
use crate::limits;
use crate::source::SourceText;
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
    #[error("a pin needs a mesh, which `--mesh` or the model can declare")]
    NeedsMesh,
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

impl PinError {
    /// The error, as that of a flag of the command line.
    fn in_flag(self, flag: String) -> Self {
        Self::Flag { flag, cause: Box::new(self) }
    }
}

fn hint(help: &Option<String>) -> String {
    help.as_ref().map_or(String::new(), |help| format!("; {help}"))
}

fn is_identifier(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// Appends an axis to a mesh.
pub(crate) fn add_axis(axes: &mut Vec<MeshAxis>, name: &str, size: i64) -> Result<(), PinError> {
    // In a pin, `_` stands for no axis.
    if !is_identifier(name) || name == "_" {
        return Err(PinError::AxisName(name.into()));
    }
    if axes.iter().any(|axis| axis.name == name) {
        return Err(PinError::RepeatedAxis(name.into()));
    }
    if size < 1 {
        return Err(PinError::AxisSize { name: name.into(), size });
    }
    let devices = axes.iter().fold(size as u64, |devices, axis| devices.saturating_mul(axis.size as u64));
    if devices > limits::DEVICES {
        return Err(PinError::TooManyDevices);
    }
    axes.push(MeshAxis { name: name.into(), size: size as usize });
    Ok(())
}

/// Looks up the axes that `pin` names. None may appear twice.
pub(crate) fn resolve(pin: &ast::PinExpr<'_>, mesh: Option<&[MeshAxis]>) -> Result<Pin, PinError> {
    let mut used = Vec::new();
    let mut dims = Vec::new();
    for names in &pin.dims {
        let Some(names) = names else {
            dims.push(None);
            continue;
        };
        let first_of_dim = used.len();
        for name in names {
            let axis = find_axis(name.text, mesh)?;
            if used.contains(&axis) {
                return Err(PinError::RepeatedAxis(name.text.into()));
            }
            used.push(axis);
        }
        dims.push(Some(used[first_of_dim..].into()));
    }
    Ok(Pin { dims })
}

fn find_axis(name: &str, mesh: Option<&[MeshAxis]>) -> Result<AxisId, PinError> {
    let Some(axes) = mesh else { return Err(PinError::NoMesh(name.into())) };
    let Some(number) = axes.iter().position(|axis| axis.name == name) else {
        let help = suggestion(name, axes.iter().map(|axis| axis.name.as_str()));
        return Err(PinError::UnknownAxis { name: name.into(), help });
    };
    if name == "pipeline" {
        return Err(PinError::Pipeline);
    }
    Ok(AxisId::new(number))
}

/// The pin that asks for all that `pin` and `earlier` ask of the tensor `name`.
pub(crate) fn combine(pin: &Pin, earlier: Option<&Pin>, name: &str, ty: &TensorType) -> Result<Pin, PinError> {
    if pin.dims.len() != ty.rank() {
        return Err(PinError::Rank { name: name.into(), ty: ty.clone(), parts: pin.dims.len() });
    }
    let Some(earlier) = earlier else { return Ok(pin.clone()) };

    // A dimension that one pin leaves open takes the other's axes. If both constrain it, they must agree.
    let mut dims = Vec::new();
    for (new, old) in pin.dims.iter().zip(&earlier.dims) {
        if new.is_some() && old.is_some() && new != old {
            return Err(PinError::Conflict(name.into()));
        }
        dims.push(new.as_ref().or(old.as_ref()).cloned());
    }

    // Each pin names an axis once, but the two may shard different dimensions over it.
    let mut axes: Vec<&AxisId> = dims.iter().flatten().flatten().collect();
    axes.sort();
    if axes.windows(2).any(|pair| pair[0] == pair[1]) {
        return Err(PinError::Conflict(name.into()));
    }
    Ok(Pin { dims })
}

/// Applies `--mesh data=2,model=4` and each `--pin 'NAME_GLOB=[_,model]'`. A glob, with `*` and `?`, is matched against
/// the whole dotted names of params, state, inputs and outputs.
pub fn apply_pin_flags(module: &mut Module, mesh: Option<&str>, pins: &[String]) -> Result<(), PinError> {
    if let Some(text) = mesh {
        declare_mesh(module, text).map_err(|error| error.in_flag(format!("--mesh {text}")))?;
    }
    for text in pins {
        apply_pin(module, text).map_err(|error| error.in_flag(format!("--pin '{text}'")))?;
    }
    Ok(())
}

fn declare_mesh(module: &mut Module, text: &str) -> Result<(), PinError> {
    let mut axes = Vec::new();
    for axis in text.split(',') {
        let (name, size) = axis.split_once('=').ok_or(PinError::MeshSyntax)?;
        let size = size.trim().parse().map_err(|_| PinError::MeshSyntax)?;
        add_axis(&mut axes, name.trim(), size)?;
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

/// The names of the params, state, inputs and outputs.
fn pinnable_names(module: &Module) -> impl Iterator<Item = &str> {
    let stored = module.storage.iter().map(|stored| stored.name.as_str());
    let inputs = module.entries.iter().flat_map(|entry| &entry.inputs).map(|input| input.name.as_str());
    let outputs = module.entries.iter().flat_map(|entry| &entry.outputs).map(|(name, _)| name.as_str());
    stored.chain(inputs).chain(outputs)
}

/// Parses a layout such as `[_, model]`, and looks its axes up in the module's mesh.
fn parse_pin(module: &Module, layout: &str) -> Result<Pin, PinError> {
    let axes = match &module.mesh {
        Some(ModuleMesh::Placed(_)) => return Err(PinError::Partitioned),
        Some(ModuleMesh::Declared { axes, .. }) => Some(axes.as_slice()),
        None => None,
    };
    let source = SourceText::new("--pin", layout);
    let arena = ast::AstArena::new();
    let written = syntax::pin(&arena, &source).map_err(|_| PinError::PinSyntax)?;
    resolve(&written, axes)
}

/// A tensor, as a message names it.
fn describe_tensor(name: &str, origin: Origin, files: &[String]) -> String {
    format!("`{name}` ({})", origin.locate(files))
}

fn apply_pin(module: &mut Module, text: &str) -> Result<(), PinError> {
    let (glob, layout) = text.rsplit_once('=').ok_or(PinError::PinSyntax)?;
    let pin = parse_pin(module, layout)?;
    if module.mesh.is_none() {
        return Err(PinError::NeedsMesh);
    }
    let glob = glob.trim();
    let pattern = WildMatch::new(glob);
    if !pinnable_names(module).any(|name| pattern.matches(name)) {
        return Err(PinError::NoMatch { glob: glob.into(), help: suggestion(glob, pinnable_names(module)) });
    }

    let files = &module.files;
    for stored in module.storage.iter_mut().filter(|stored| pattern.matches(&stored.name)) {
        let what = describe_tensor(&stored.name, stored.origin, files);
        stored.pin = Some(combine(&pin, stored.pin.as_ref(), &what, &stored.ty)?);
    }
    for entry in &mut module.entries {
        for input in entry.inputs.iter_mut().filter(|input| pattern.matches(&input.name)) {
            let what = describe_tensor(&input.name, input.origin, files);
            input.pin = Some(combine(&pin, input.pin.as_ref(), &what, &input.ty)?);
        }
        // An output has no pin of its own, so a node is appended, unless its last one already asks for as much.
        for (name, value) in entry.outputs.iter_mut().filter(|(name, _)| pattern.matches(name)) {
            let node = &entry.graph[*value];
            let earlier = if let Op::Pin(earlier) = &node.op { Some(earlier) } else { None };
            let combined = combine(&pin, earlier, &describe_tensor(name, node.origin, files), &node.ty)?;
            if earlier != Some(&combined) {
                *value = entry.graph.push(Node::new(Op::Pin(combined), [*value], node.ty.clone(), node.origin));
                entry.graph.name(*value, name.as_str().into());
            }
        }
    }
    Ok(())
}
