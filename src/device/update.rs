//! Changes entries of a table on a device, with no wait.

use crate::kernels::args::{MOST_UPDATES, UpdateArgs};
use crate::problem::expect_dtype;
use crate::{DType, Error, Result, Stream, TensorMut};

impl Stream {
    /// Queues setting entries of an `i32` tensor, such as lengths or a page table. Each is an index in
    /// row-major order and a value, and of two with one index the later wins.
    ///
    /// Unlike [`Buffer::write`](crate::Buffer::write), it neither allocates nor synchronises: the values
    /// travel as a kernel's arguments, 256 to a launch. A graph would capture them as they are now.
    ///
    /// ```
    /// let stream = waveattn::Device::cpu().stream()?;
    /// let mut table = waveattn::ndarray::arr2(&[[4, -1], [7, -1]]);
    /// stream.update(&mut table, [(3, 9)])?;
    /// assert_eq!(table[[1, 1]], 9);
    /// # Ok::<(), waveattn::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the tensor is not `i32` or is on another device, or an index lies outside it, and then
    /// nothing is set. Also if the runtime refuses a launch.
    pub fn update<'a>(
        &self,
        table: impl Into<TensorMut<'a>>,
        entries: impl IntoIterator<Item = (usize, i32), IntoIter: Clone>,
    ) -> Result<()> {
        let (table, entries, device) = (
            table.into().into_shared(),
            entries.into_iter(),
            self.device(),
        );
        let (layout, stream) = (table.layout(), self.handle_on(device.id())?);
        table.expect_on("the table", device.id())?;
        expect_dtype("the table", layout, &[DType::I32])?;
        let size: usize = layout.shape().iter().product();
        let address_of = |mut index: usize| {
            if index >= size {
                let rule = format!("the table has {size} entries");
                return Err(Error::value("an entry's index", index, rule));
            }
            let mut address = table.address();
            for (axis, extent) in layout.shape().iter().enumerate().rev() {
                address =
                    address.wrapping_add_signed((index % extent) as i64 * layout.byte_stride(axis));
                index /= extent;
            }
            Ok(address)
        };
        (entries.clone()).try_for_each(|(index, _)| address_of(index).map(drop))?;

        let (mut args, mut count, mut entries) = (UpdateArgs::default(), 0, entries.peekable());
        while let Some((index, value)) = entries.next() {
            let address = address_of(index)?;
            // Two threads must not write one entry.
            let earlier = args.addresses[..count]
                .iter()
                .position(|&other| other == address);
            let at = earlier.unwrap_or(count);
            (args.addresses[at], args.values[at], count) = (address, value, count.max(at + 1));
            if count == MOST_UPDATES || entries.peek().is_none() {
                // SAFETY: the addresses are distinct entries of a tensor that is borrowed uniquely.
                unsafe { device.backend().update(stream, &args, count) }?;
                count = 0;
            }
        }
        Ok(())
    }
}
