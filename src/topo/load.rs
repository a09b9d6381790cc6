//! Resolves what follows `-t`: a preset, a topology file, or the saved output of `nvidia-smi topo -m`.

use super::matrix::Card;
use super::{Error, file, smi, text};
use std::io::Read;
use std::path::Path;
use tg_topology::{GpuSpec, Preset, Topology, TopologyError};

/// No topology needs a longer file, and a wrong path may name a checkpoint or a device that never ends.
const MOST_BYTES: u64 = 16 << 20;

/// The topology that `spec` names. `gpu` is for the output of nvidia-smi, which does not say what its GPUs are: one
/// kind for all of them, or one for each with commas between.
pub fn load(spec: &str, gpu: Option<&str>) -> Result<Topology, Error> {
    let path = Path::new(spec);
    match Topology::preset(spec) {
        Ok(topology) => without_gpu(topology, gpu),
        Err(_)
            if path.exists() || spec.contains(['/', '\\']) || (path.extension().is_some() && !spec.contains(':')) =>
        {
            let mut bytes = Vec::new();
            let opened = std::fs::File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes));
            opened.map_err(|source| Error::Io { action: format!("read the topology {spec:?}"), source })?;
            if bytes.len() as u64 > MOST_BYTES {
                return Err(Error::request(format!("{spec:?} is too large to be a topology"), "check the path"));
            }
            parse(spec, &bytes, gpu)
        }
        Err(TopologyError::UnknownPreset { nearest: None, .. }) => Err(Error::request(
            format!("there is no preset or file named {spec:?}"),
            format!("the presets are {}", Preset::ALL.map(|preset| preset.name).join(", ")),
        )),
        Err(error) => Err(error.into()),
    }
}

/// The topology in `bytes`, the contents of the file at `path`. `gpu` is as for [`load`].
pub fn parse(path: &str, bytes: &[u8], gpu: Option<&str>) -> Result<Topology, Error> {
    let (path, text) = (path.replace(char::is_control, "\u{fffd}"), text::clean(bytes));
    let name = Path::new(&path).file_stem().and_then(|stem| stem.to_str()).unwrap_or("topology");
    if text.trim().is_empty() {
        return Err(Error::request(format!("{path} is empty"), "`tg topo detect` writes a topology for this machine"));
    }
    if !smi::resembles(&text) {
        return without_gpu(file::read(&text, name).map_err(|mistake| mistake.in_file(&path, text))?, gpu);
    }
    let matrix = smi::read(&text).map_err(|mistake| mistake.in_file(&path, text))?;
    let Some(kinds) = gpu else {
        let help = format!("add `--gpu KIND`, with one of {}", GpuSpec::ALL.map(|gpu| gpu.name).join(", "));
        return Err(Error::request(format!("{path} is the output of nvidia-smi, which does not name its GPUs"), help));
    };
    let cards =
        kinds.split(',').map(|kind| GpuSpec::find(kind.trim()).map(Card::from)).collect::<Result<Vec<_>, _>>()?;
    let cards = match (&cards[..], matrix.gpu_count()) {
        ([card], count) => vec![card.clone(); count],
        (_, count) if cards.len() == count => cards,
        (_, count) => {
            let message = format!("`--gpu` names {} GPUs, but {path} has {count}", cards.len());
            return Err(Error::request(message, "name one kind for all of them, or one for each"));
        }
    };
    Ok(Topology::new(name, vec![(matrix.machine(&cards), 1)])?)
}

fn without_gpu(topology: Topology, gpu: Option<&str>) -> Result<Topology, Error> {
    match gpu {
        None => Ok(topology),
        Some(_) => Err(Error::request(
            format!("`--gpu` does not apply to {}, which names its own devices", topology.name()),
            "leave it out: it is for the saved output of `nvidia-smi topo -m`",
        )),
    }
}
