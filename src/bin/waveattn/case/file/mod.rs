//! Case files and result files. `docs/case-files.md` describes them.

mod container;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::str::FromStr;

use clap::ValueEnum;
use waveattn::DType;
use waveattn::ndarray::ArrayD;

use super::settings::fill;
use super::{Array, Case, Placement, STORED, Settings, Staging, StoredType, input_names};
use crate::system::failure::{Failure, Result};
use crate::system::hardware::DeviceChoice;

const VERSION_KEY: &str = "waveattn-version";
const VERSION: &str = "1";
const STAGING_KEY: &str = "waveattn-staging";
const NOTE_KEY: &str = "note";

/// What a flag or the file's metadata can set. A flag wins.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Flags {
    /// auto, cpu, hip:N or cuda:N [default: auto]
    #[arg(long)]
    pub device: Option<DeviceChoice>,
    /// The order of the axes of q, k, v and out [default: bshd]
    #[arg(long)]
    pub layout: Option<AxisOrder>,
    /// What the bytes of k are, if it is u8
    #[arg(long, value_name = "TYPE", ignore_case = true)]
    k_type: Option<StoredType>,
    /// What the bytes of v are, if it is u8
    #[arg(long, value_name = "TYPE", ignore_case = true)]
    v_type: Option<StoredType>,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum AxisOrder {
    /// Batch, length, heads, head size, as in FlashAttention
    #[default]
    Bshd,
    /// Batch, heads, length, head size, as in PyTorch
    Bhsd,
}

impl AxisOrder {
    /// The axes that trade places between this order and the library's.
    fn swapped_axes(self, rank: usize) -> Option<(usize, usize)> {
        (self == AxisOrder::Bhsd && rank >= 3).then(|| (rank - 3, rank - 2))
    }

    /// Converts to the library's order, or back.
    fn convert(self, dtype: DType, shape: &[usize], bytes: &[u8]) -> Array {
        let (mut placement, mut shape) = (Placement::contiguous(shape), shape.to_vec());
        if let Some((a, b)) = self.swapped_axes(shape.len()) {
            shape.swap(a, b);
            placement.strides.swap(a, b);
        }
        placement.gather(dtype, &shape, bytes)
    }

    /// Adds what the library cannot know to a message about shapes.
    pub fn explain(self, failure: Failure) -> Failure {
        let hint = match self {
            AxisOrder::Bhsd => "with --layout bhsd, these shapes have length and heads swapped",
            AxisOrder::Bshd => "if the file has heads before length, add --layout bhsd",
        };
        let concerns_order = |message: &str| {
            let rows = ["k has shape", "v has shape", "expected_out has shape"];
            rows.iter().any(|start| message.starts_with(start))
                && (self == AxisOrder::Bhsd || message.contains("must divide"))
        };
        match failure {
            Failure::BadInput(message) if concerns_order(&message) => {
                Failure::BadInput(format!("{message} ({hint})"))
            }
            other => other,
        }
    }
}

/// Reads a case, and completes `flags` from its metadata.
pub fn read(path: &Path, flags: Flags) -> Result<(Case, Flags)> {
    decode(&container::load(path)?, flags)
        .map_err(|why| Failure::BadInput(format!("{}: {why}", path.display())))
}

/// As [`read`], from memory.
pub fn parse(bytes: &[u8], flags: Flags) -> Result<(Case, Flags)> {
    decode(bytes, flags).map_err(Failure::BadInput)
}

fn decode(bytes: &[u8], mut flags: Flags) -> Result<(Case, Flags), String> {
    let (mut stored, metadata) = container::open(bytes)?;
    let staging = read_metadata(metadata, &mut flags)?;
    let layout = flags.layout.unwrap_or_default();
    if let Some(name) = ["q", "k", "v"]
        .iter()
        .find(|&&name| !stored.contains_key(name))
    {
        let found: Vec<_> = stored.keys().take(12).collect();
        return Err(format!(
            "it has no tensor named {name}; its tensors are {found:?}"
        ));
    }
    let mut tensors = BTreeMap::new();
    for name in input_names() {
        if let Some(tensor) = stored.remove(name) {
            tensors.insert(name, container::input(name, &tensor, layout)?);
        }
    }
    for ([name, _, flag], asked) in STORED.into_iter().zip([flags.k_type, flags.v_type]) {
        let array = tensors.remove(name).expect("it has been found");
        let retyped = container::retype([name, flag], array, asked.map(DType::from));
        tensors.insert(name, retyped?);
    }
    let mut expected = |name| stored.remove(name).map(|t| container::floats(name, &t));
    let mut expected_out = expected("expected_out").transpose()?;
    let expected_lse = expected("expected_lse").transpose()?;
    if let Some(out) = &mut expected_out
        && let Some((a, b)) = layout.swapped_axes(out.ndim())
    {
        out.swap_axes(a, b);
    }
    if !stored.is_empty() {
        let (unknown, known): (Vec<_>, Vec<_>) = (stored.keys().collect(), input_names().collect());
        note!(
            "warning: ignoring the tensors {unknown:?}; the inputs are {}",
            known.join(", ")
        );
    }
    let case = Case {
        tensors,
        settings: flags.settings.clone(),
        expected_out,
        expected_lse,
        staging,
    };
    Ok((case, flags))
}

fn read_metadata(
    mut metadata: BTreeMap<String, String>,
    flags: &mut Flags,
) -> Result<Option<Staging>, String> {
    if let Some(version) = metadata
        .remove(VERSION_KEY)
        .filter(|found| found != VERSION)
    {
        return Err(format!(
            "its {VERSION_KEY} is {version:?}, but this program reads version {VERSION}"
        ));
    }
    let staging = (metadata
        .remove(STAGING_KEY)
        .map(|json| serde_json::from_str(&json)))
    .transpose()
    .map_err(|error| format!("its {STAGING_KEY} is damaged: {error}"))?;
    let mut seen = HashMap::new();
    for (key, text) in &metadata {
        let (name, text) = (key.trim_start_matches('-').replace('_', "-"), text.trim());
        let name = name.to_lowercase();
        if let Some((other, value)) = seen
            .insert(name.clone(), (key, text))
            .filter(|s| s.1 != text)
        {
            return Err(format!(
                "its metadata has both {other} {value:?} and {key} {text:?}"
            ));
        }
        let stored_type = |text: &str| {
            StoredType::from_str(text, true)
                .map_err(|_| "must be q8_0, q4_0 or the tensor's own type")
        };
        let known = match name.as_str() {
            "device" => fill(&mut flags.device, text, FromStr::from_str),
            "layout" => fill(&mut flags.layout, text, |text| {
                AxisOrder::from_str(text, true).map_err(|_| "must be bshd or bhsd")
            }),
            "k-type" => fill(&mut flags.k_type, text, stored_type),
            "v-type" => fill(&mut flags.v_type, text, stored_type),
            // PyTorch tools add "format".
            "format" | NOTE_KEY => Ok(true),
            _ => flags.settings.fill(&name, text),
        };
        if !known.map_err(|why| format!("{key} is {text:?} in its metadata: {why}"))? {
            note!("warning: ignoring the metadata {key:?}, which is not the name of an option");
        }
    }
    Ok(staging)
}

/// A case file that runs as `case` does, with a note for whoever opens it.
pub fn case_bytes(case: &Case, note: &str) -> Result<Vec<u8>> {
    let narrow = |values: &ArrayD<f64>| Array::from(&values.mapv(|value| value as f32));
    let expected = [
        ("expected_out", case.expected_out.as_ref().map(narrow)),
        ("expected_lse", case.expected_lse.as_ref().map(narrow)),
    ];
    let tensors = (case.tensors.iter().map(|(name, array)| (*name, array)))
        .chain((expected.iter()).filter_map(|(name, array)| Some((*name, array.as_ref()?))));
    let staging = serde_json::to_string(&case.staging.clone().unwrap_or_default());
    let staging = (STAGING_KEY, staging.expect("its keys are strings"));
    let types = (STORED.into_iter().filter(|_| case.is_mixed()))
        .map(|[name, _, flag]| (flag, case.tensors[name].dtype().to_string()));
    serialize(
        tensors,
        case.settings
            .entries()
            .chain(types)
            .chain([staging, (NOTE_KEY, note.into())]),
    )
}

pub fn result_bytes(out: Array, lse: Option<Array>, layout: AxisOrder) -> Result<Vec<u8>> {
    let out = {
        let ours = out;
        layout.convert(ours.dtype(), ours.shape(), ours.bytes())
    };
    serialize(
        [("out", &out)]
            .into_iter()
            .chain(lse.iter().map(|lse| ("lse", lse))),
        [],
    )
}

fn serialize<'a>(
    tensors: impl Iterator<Item = (&'static str, &'a Array)>,
    metadata: impl IntoIterator<Item = (&'static str, String)>,
) -> Result<Vec<u8>> {
    let tensors = tensors.map(|(name, array)| (name, container::store(array)));
    let metadata = (metadata.into_iter().chain([(VERSION_KEY, VERSION.into())]))
        .map(|(key, value)| (key.to_owned(), value));
    safetensors::serialize(tensors, Some(metadata.collect()))
        .map_err(|error| Failure::BadInput(format!("cannot store the tensors: {error}")))
}
