//! A device's kernels. Each attention kernel is loaded when a plan first needs it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use super::driver::Context;
use super::launch::{Kernel, PreparedCall};
use super::merge::{CLAIMED_BYTES, SplitMerge};
use super::module::{Function, Module, cubin};
use super::select::{Choice, eligible};
use super::variants::{GROUP_THREADS, Variant};
use crate::Result;
use crate::problem::Problem;

/// An attention kernel that the build script compiled.
pub struct Built {
    pub name: &'static str,
    pub variant: Variant,
    cubin: &'static [u8],
}

include!(concat!(env!("OUT_DIR"), "/cuda_kernels.rs"));

const SUPPORT_THREADS: u32 = 128;

pub struct Kernels {
    context: Arc<Context>,
    loaded: Mutex<HashMap<&'static str, Function>>,
    support: Arc<Module>,
    pub merge_partials: Function,
    pub append_tokens: Function,
    pub advance_lengths: Function,
}

impl Kernels {
    pub fn load(context: &Arc<Context>) -> Result<Kernels> {
        let support = Module::load(context, cubin!("support"))?;
        let function = |symbol| support.function(symbol, SUPPORT_THREADS, 0);
        Ok(Kernels {
            context: context.clone(),
            loaded: Mutex::default(),

            merge_partials: function("merge_partials")?,
            append_tokens: function("append_tokens")?,
            advance_lengths: function("advance_lengths")?,
            support,
        })
    }

    pub fn choices(&self, problem: &Problem) -> Result<Vec<Choice>> {
        eligible(problem, BUILT, &self.context.info)
    }

    pub fn prepare(&self, problem: &Problem, name: &str) -> Result<PreparedCall> {
        let choices = self.choices(problem)?;
        let chosen = choices
            .iter()
            .find(|choice| choice.built.name == name)
            .expect("it was listed");
        let twin = choices.last().filter(|_| !chosen.built.variant.general);
        let merge = self
            .support
            .function("merge_splits", SUPPORT_THREADS, CLAIMED_BYTES)?;
        Ok(PreparedCall {
            chosen: self.kernel(chosen)?,
            general_twin: twin.map(|twin| self.kernel(twin)).transpose()?,
            clear_job_counter: self.support.function("clear_job_counter", 1, 0)?,
            merge_splits: SplitMerge(merge.dependent()),
        })
    }

    fn kernel(&self, choice: &Choice) -> Result<Kernel> {
        let Built {
            name,
            variant,
            cubin,
        } = choice.built;
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if !loaded.contains_key(name) {
            let threads = (1 + variant.consumers) * GROUP_THREADS;
            let module = Module::load(&self.context, cubin)?;
            loaded.insert(
                name,
                module.function(&name.replace('-', "_"), threads, variant.shared_bytes())?,
            );
        }
        let function = match choice.geometry.counter_offset {
            Some(_) => loaded[name].clone().dependent(),
            None => loaded[name].clone(),
        };
        Ok(Kernel {
            name,
            function,
            geometry: choice.geometry,
        })
    }
}
