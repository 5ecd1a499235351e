//! Runs a staged case on one kernel after another, and judges all that each of them did.

use waveattn::accuracy::{self, Report, Rule};
use waveattn::reference::Reference;
use waveattn::{Device, DeviceId};

use crate::case::{Array, Case, Demand, Route, Settings};
use crate::failure::{Failure, Result};
use crate::routes;
use crate::staged::{Launcher, NAN_BYTE, Staged};

/// A byte that makes a huge finite number in every type, which a maximum would not pass over as it
/// does NaN. A value that was never written also differs between runs with the two poisons.
const HUGE_BYTE: u8 = 0x7B;

/// What one launch gave.
#[derive(PartialEq)]
pub struct Outcome {
    pub kernel: &'static str,
    pub out: Array,
    pub lse: Option<Array>,
}

impl Outcome {
    pub fn judge(&self, case: &Case, reference: &Reference) -> Result<Report> {
        let rule = match case.demand() {
            Demand::Strict => Rule::Strict,
            _ => Rule::Standard,
        };
        let lse = self.lse.as_ref().map(Array::view);
        Ok(accuracy::check(reference, self.out.view(), lse, rule)?)
    }
}

pub struct Trial<'a> {
    pub staged: Staged<'a>,
    /// Computed for the first kernel that needs it.
    reference: Option<Reference>,
}

impl<'a> Trial<'a> {
    pub fn new(device: &Device, case: &'a Case) -> Result<Self> {
        Ok(Trial {
            staged: Staged::new(device, case)?,
            reference: None,
        })
    }

    /// `settings` are the case's own, with at most a kernel or a schedule chosen.
    pub fn run(&mut self, settings: &Settings, repeat: bool) -> Result<Outcome> {
        let case = self.staged.case;
        let mut launcher = self.staged.launcher(&settings.options())?;
        let launched = self.launch(&mut launcher, NAN_BYTE);
        if case.demand() == Demand::Contained {
            return self.judge_nonsense(launched, &launcher);
        }
        let outcome = launched?;
        let planned = launcher.plan.kernel();
        let asked_for = settings.kernel.as_deref().unwrap_or(planned);
        let must_run = case.route() == Route::Direct && self.staged.is_aligned();
        if asked_for != planned || (outcome.kernel != planned && must_run) {
            return wrong(format!("{} ran in place of {asked_for}", outcome.kernel));
        }
        let reference = match &self.reference {
            Some(reference) => reference,
            None => self
                .reference
                .insert(case.with_expectations(case.reference()?)?),
        };
        let report = outcome.judge(case, reference)?;
        if !report.passed() {
            return wrong(format!("{} is wrong: {report}", outcome.kernel));
        }
        if repeat && self.launch(&mut launcher, HUGE_BYTE)? != outcome {
            return wrong(format!(
                "{} gave other bits the second time: it has a race, or depends on what its \
                 outputs or workspace held before",
                outcome.kernel
            ));
        }
        Ok(outcome)
    }

    fn launch(&mut self, launcher: &mut Launcher, poison: u8) -> Result<Outcome> {
        self.staged.poison(launcher, poison)?;
        let kernel = match self.staged.case.route() {
            Route::Direct => self.staged.launch(launcher),
            Route::Merged(parts) => routes::merge(&mut self.staged, parts.into()),
            Route::Cached(page_size) => routes::cache(&mut self.staged, page_size.map(usize::from)),
        }?;
        let (out, lse) = self.staged.fetch(launcher, poison)?;
        Ok(Outcome { kernel, out, lse })
    }

    fn judge_nonsense(&self, launched: Result<Outcome>, launcher: &Launcher) -> Result<Outcome> {
        match (self.staged.stream.device().id(), launched) {
            (DeviceId::Cpu, Ok(_)) => wrong("the CPU accepted tables that are not valid".into()),
            (DeviceId::Cpu, Err(Failure::BadInput(_))) => {
                let (out, lse) = self.staged.fetch(launcher, NAN_BYTE)?;
                let kernel = launcher.plan.kernel();
                Ok(Outcome { kernel, out, lse })
            }
            (_, launched) => launched,
        }
    }
}

fn wrong<T>(message: String) -> Result<T> {
    Err(Failure::WrongResult(message))
}
