//! Reads what `--profile` names: the profile of a run, or the kernel times of `tg tune`. `docs/profiles.md` has the formats.

use crate::tune::{self, TuningProfile};
use crate::{Error, Topology, files, profiled};
use serde_json::Value;
use std::path::Path;
use tg_runtime::profile::Profile;

pub enum Measurements {
    Run(Profile),
    Kernels(TuningProfile),
}

impl Measurements {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let text = files::read_text(path, "a profile")?;
        Self::parse(&text).map_err(|cause| Error::Read { path: path.into(), cause: std::io::Error::other(cause) })
    }

    fn parse(text: &str) -> Result<Self, String> {
        let mut json: Value = serde_json::from_str(text).map_err(malformed)?;
        let is_tuning = json.get("tuned").is_some();
        let newest = if is_tuning { tune::VERSION } else { tg_runtime::profile::VERSION };
        match json["version"].as_u64() {
            Some(1) => migrate_null_constants(&mut json),
            Some(other) if other != newest => {
                return Err(format!("it has format version {other}, and this version of tg reads only 1 to {newest}"));
            }
            _ => {}
        }
        if is_tuning {
            Ok(Self::Kernels(serde_json::from_value(json).map_err(malformed)?))
        } else {
            Ok(Self::Run(serde_json::from_value(json).map_err(malformed)?))
        }
    }

    /// `topology` with its speeds fitted to these measurements.
    pub fn apply(&self, topology: Topology) -> Result<Topology, Error> {
        match self {
            Self::Run(profile) => profiled::fit_to_profile(&topology, profile),
            Self::Kernels(tuning) => tuning.apply(topology),
        }
    }
}

fn malformed(cause: serde_json::Error) -> String {
    format!("it is not a profile that `tg run --profile` or `tg tune` wrote: {cause}")
}

/// Migrates either kind of profile from version 1, which wrote `null` for a constant that is infinite or NaN. Which of
/// those it was makes no difference to a kernel's time.
fn migrate_null_constants(json: &mut Value) {
    match json {
        Value::Array(items) => items.iter_mut().for_each(migrate_null_constants),
        Value::Object(fields) => match fields.get_mut("Float") {
            Some(constant) if constant.is_null() => *constant = "NaN".into(),
            _ => fields.values_mut().for_each(migrate_null_constants),
        },
        _ => {}
    }
}
