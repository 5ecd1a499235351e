//! The worker's side of a benchmark: checks one workload, and then times it.

use serde::{Deserialize, Serialize};
use waveattn::{Device, DeviceId};

use super::protocol::{Forced, launching};
use crate::bench::results::{Record, Status};
use crate::bench::workload;
use crate::harness::stopwatch::Stopwatch;
use crate::harness::trial::Trial;
use crate::system::failure::{Failure, Result};

/// One workload for the worker to time.
#[derive(Serialize, Deserialize)]
pub struct Order {
    /// All but the outcome.
    pub record: Record,
    pub forced: Forced,
    pub seconds: Option<f64>,
    pub barred: Vec<String>,
}

pub fn answer(device: &Device, order: Order) -> Result<Record> {
    let mut record = order.record;
    let dtype = workload::dtype(&record.dtype).expect("a type wrote it");
    let full = record.shape.expect("a blank record has one");
    let (shape, mut stopwatch) = (full.fitted_to(device), Stopwatch::new(device)?);
    if let Some(shortage) = shape.shortage(device, dtype) {
        (record.status, record.note) = (Status::TooLarge, Some(format!("it {shortage}")));
        return Ok(record);
    }
    let case = shape.case(dtype)?;
    let settings = order.forced.over(&case.settings);
    let planned = device.plan(&case.inputs(), &settings.options())?.kernel();
    if order.barred.iter().any(|kernel| kernel == planned) {
        record.note = Some(format!("{planned} crashed or hung before"));
        return Ok(record);
    }
    let mut trial = Trial::new(device, &case)?;
    launching(planned);
    record.kernel = Some(match trial.run(&settings, false) {
        Err(Failure::WrongResult(why)) => {
            (record.status, record.note) = (Status::Wrong, Some(why));
            record.kernel = Some(planned.into());
            return Ok(record);
        }
        outcome => outcome?.kernel.into(),
    });
    let mut launcher = trial.staged.launcher(&settings.options())?;
    let seconds = order.seconds.unwrap_or(if device.id() == DeviceId::Cpu {
        1.0
    } else {
        0.2
    });
    launching(planned);
    let Some(timing) = stopwatch.measure(&mut trial.staged, &mut launcher, seconds)? else {
        record.status = Status::Emulated;
        record.note =
            (shape != full).then(|| format!("shrunk to {} x {} tokens", shape.len_q, shape.len_k));
        return Ok(record);
    };
    (record.status, record.median_us) = (Status::Timed, Some(timing.median_us));
    (record.spread, record.runs) = (Some(timing.spread), Some(timing.runs));
    record.tflops = Some(shape.flops() / timing.median_us / 1e6);
    record.gbps = Some(shape.bytes(dtype) / timing.median_us / 1e3);
    Ok(record)
}
