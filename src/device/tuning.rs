//! Where a [`Tuning`] meets a device.

use crate::problem::Problem;
use crate::{Device, Error, Inputs, Layout, Options, Result, Tuning};

impl Device {
    /// The same device, whose plans take the kernels that `tuning` holds for this card. A call that
    /// is unlike all the measured ones keeps its default, and [`Options::kernel`] still wins.
    ///
    /// # Errors
    /// If the card was tuned with another build of the kernels.
    pub fn tuned(&self, tuning: &Tuning) -> Result<Device> {
        Ok(Device {
            backend: self.backend.clone(),
            choices: tuning.choices_for(self.info())?,
        })
    }
}

impl Tuning {
    /// Records that `kernel` is the fastest for this call on `device`. What the same card had from
    /// another build of the kernels is dropped.
    ///
    /// # Errors
    /// If the call is invalid, or `kernel` cannot run it.
    pub fn record<T: AsRef<Layout>>(
        &mut self,
        device: &Device,
        inputs: &Inputs<T>,
        options: &Options,
        kernel: &str,
    ) -> Result<()> {
        let eligible = device.kernels(inputs, options)?;
        if !eligible.contains(&kernel) {
            let rule = format!("this call can run only on {}", eligible.join(", "));
            return Err(Error::value("kernel", kernel, rule));
        }
        self.insert(
            device.info(),
            &Problem::new(inputs, options)?,
            [eligible[0], kernel],
        );
        Ok(())
    }
}
