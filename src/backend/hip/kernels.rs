//! A device's kernels. Each attention kernel is loaded when a plan first needs it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::launch::{Kernel, PreparedCall};
use super::module::{CODE_OBJECTS, CodeObject, Function, Module};
use super::runtime::Context;
use super::select::{Geometry, eligible, general_twin};
use super::variants::{UTILITIES, UTILITY_THREADS, Variant, variants};
use crate::problem::Problem;
use crate::{DeviceInfo, Result};

pub struct Kernels {
    context: Arc<Context>,
    /// The variants that were built for this device, and their code, in the same order.
    table: Vec<Variant>,
    objects: Vec<&'static CodeObject>,
    loaded: Mutex<HashMap<&'static str, Function>>,
    merge_splits: Function,
    pub merge_partials: Function,
    pub append_tokens: Function,
    pub advance_lengths: Function,
}

impl Kernels {
    /// `target` is one that was built for.
    pub fn load(context: &Arc<Context>, target: &str) -> Result<Kernels> {
        let find = |name: &str| {
            CODE_OBJECTS
                .iter()
                .find(|o| o.target == target && o.name == name)
        };
        let built = |variant: Variant| Some((variant, find(&variant.name())?));
        let (table, objects) = variants(target).into_iter().filter_map(built).unzip();
        let utilities = Module::load(context, find(UTILITIES).expect("every target has them"))?;
        let utility = |symbol| utilities.function(symbol, UTILITY_THREADS);
        Ok(Kernels {
            context: context.clone(),
            table,
            objects,
            loaded: Mutex::default(),
            merge_splits: utility("merge_splits")?,
            merge_partials: utility("merge_partials")?,
            append_tokens: utility("append_tokens")?,
            advance_lengths: utility("advance_lengths")?,
        })
    }

    pub fn names(&self, problem: &Problem, device: &DeviceInfo) -> Result<Vec<&'static str>> {
        Ok(eligible(problem, &self.table, device)?
            .iter()
            .map(|v| self.object(v).name)
            .collect())
    }

    pub fn prepare(
        &self,
        problem: &Problem,
        name: &str,
        device: &DeviceInfo,
    ) -> Result<PreparedCall> {
        let eligible = eligible(problem, &self.table, device)?;
        let chosen = eligible
            .iter()
            .find(|v| self.object(v).name == name)
            .expect("it was listed");
        let twin = general_twin(chosen, &eligible).filter(|_| !chosen.general);
        let kernel = |variant: &Variant| {
            Ok(Kernel {
                name: self.object(variant).name,
                geometry: Geometry::new(problem, variant, device)?,
                function: self.function(variant)?,
            })
        };
        Ok(PreparedCall {
            chosen: kernel(chosen)?,
            general_twin: twin.as_ref().map(kernel).transpose()?,
            merge_splits: self.merge_splits.clone(),
        })
    }

    fn object(&self, variant: &Variant) -> &'static CodeObject {
        self.objects[self
            .table
            .iter()
            .position(|v| v == variant)
            .expect("it is from the table")]
    }

    fn function(&self, variant: &Variant) -> Result<Function> {
        let object = self.object(variant);
        let mut loaded = self
            .loaded
            .lock()
            .unwrap_or_else(|poisoned| poisoned.into_inner());
        if !loaded.contains_key(object.name) {
            let module = Module::load(&self.context, object)?;
            loaded.insert(
                object.name,
                module.function(&variant.symbol(), variant.threads())?,
            );
        }
        Ok(loaded[object.name].clone())
    }
}
