//! The safe Rust API: typed arrays, on a stream that the communicator owns.

use std::marker::PhantomData;
use std::sync::Arc;

use super::sharing::Allocation;
use super::{Broadcast, Communicator, Request};
use crate::algorithm::Op;
use crate::dtype::{Dtype, Reduce};
use crate::error::{Result, ensure};
use crate::platform::{Platform, SideStream};

mod sealed {
    pub trait Sealed {}

    /// An array's address, its length, and whether it is host memory.
    pub type Parts = (u64, usize, bool);
}
use sealed::Parts;

/// A type that r4d can reduce.
pub trait Element: bytemuck::Pod + sealed::Sealed {
    const DTYPE: Dtype;
}

macro_rules! elements {
    ($($type:ty: $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: Dtype = Dtype::$dtype;
        }
    )*};
}
elements!(half::bf16: Bf16, half::f16: Fp16, f32: Fp32, f64: Fp64, i8: I8, u8: U8, i32: I32, u32: U32, i64: I64, u64: U64);

/// Memory on a communicator's device, from [`Communicator::empty`].
pub struct Buffer<T> {
    allocation: Arc<Allocation>,
    side: Arc<dyn SideStream>,
    length: usize,
    on_cpu: bool,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    /// For the host's own kernels, and for [`Communicator::unregister`].
    pub fn address(&self) -> u64 {
        self.allocation.address()
    }

    /// Copies `values` in, after its communicator's earlier collectives.
    pub fn write(&mut self, values: &[T]) -> Result<()> {
        ensure!(
            values.len() == self.length,
            InvalidArgument,
            "{} values for a buffer of {}",
            values.len(),
            self.length
        );
        // SAFETY: they fit.
        unsafe { self.side.write(self.address(), bytemuck::cast_slice(values)) }
    }

    /// Copies the values out, after its communicator's earlier collectives.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); self.length];
        // SAFETY: the buffer holds that many.
        unsafe { self.side.read(self.address(), bytemuck::cast_slice_mut(&mut values)) }?;
        Ok(values)
    }
}

/// What a collective works on: a [`Buffer`], or on the CPU also a slice.
pub trait Data<T>: sealed::Sealed {
    #[doc(hidden)]
    fn parts(&self) -> Parts;
    #[doc(hidden)]
    fn parts_mut(&mut self) -> Parts;
}

impl<T> sealed::Sealed for Buffer<T> {}
impl<T: Element> Data<T> for Buffer<T> {
    fn parts(&self) -> Parts {
        (self.address(), self.length, self.on_cpu)
    }

    fn parts_mut(&mut self) -> Parts {
        self.parts()
    }
}

impl<T> sealed::Sealed for [T] {}
impl<T: Element> Data<T> for [T] {
    fn parts(&self) -> Parts {
        (self.as_ptr() as u64, self.len(), true)
    }

    fn parts_mut(&mut self) -> Parts {
        (self.as_mut_ptr() as u64, self.len(), true)
    }
}

/// On a GPU these return at once, and [`Communicator::synchronize`] gives their errors.
impl Communicator {
    /// A zeroed buffer on which collectives skip the staging copy. All ranks call it together.
    pub fn empty<T: Element>(&self, length: usize) -> Result<Buffer<T>> {
        let allocation = self.allocate((length as u64).saturating_mul(T::DTYPE.size()))?;
        Ok(Buffer {
            allocation,
            side: self.side.clone(),
            length,
            on_cpu: self.is_on_cpu(),
            element: PhantomData,
        })
    }

    /// Every rank's `output` becomes the reduction of all the inputs.
    pub fn all_reduce<T: Element>(
        &mut self,
        input: &(impl Data<T> + ?Sized),
        output: &mut (impl Data<T> + ?Sized),
        reduce: Reduce,
    ) -> Result<()> {
        self.typed::<T>(Op::Allreduce, input.parts(), output.parts_mut(), reduce)
    }

    /// Likewise, over the input.
    pub fn all_reduce_in_place<T: Element>(
        &mut self,
        data: &mut (impl Data<T> + ?Sized),
        reduce: Reduce,
    ) -> Result<()> {
        let parts = data.parts_mut();
        self.typed::<T>(Op::Allreduce, parts, parts, reduce)
    }

    /// Rank r's `output` becomes shard r of the reduction.
    pub fn reduce_scatter<T: Element>(
        &mut self,
        input: &(impl Data<T> + ?Sized),
        output: &mut (impl Data<T> + ?Sized),
        reduce: Reduce,
    ) -> Result<()> {
        self.typed::<T>(Op::ReduceScatter, input.parts(), output.parts_mut(), reduce)
    }

    /// Every rank's `output` becomes all the inputs, in rank order.
    pub fn all_gather<T: Element>(
        &mut self,
        input: &(impl Data<T> + ?Sized),
        output: &mut (impl Data<T> + ?Sized),
    ) -> Result<()> {
        self.typed::<T>(Op::AllGather, input.parts(), output.parts_mut(), Reduce::Sum)
    }

    /// Every rank's `data` becomes the root's.
    pub fn broadcast<T: Element>(
        &mut self,
        data: &mut (impl Data<T> + ?Sized),
        options: Broadcast,
    ) -> Result<()> {
        let (address, numel) = self.usable(data.parts_mut())?;
        // SAFETY: as in `typed`; the element size is the type's own.
        unsafe {
            self.enqueue_broadcast(
                address,
                numel,
                T::DTYPE,
                Broadcast { element_bytes: None, ..options },
                self.side.stream(),
            )
        }
    }

    /// Returns once every rank has called it.
    pub fn barrier(&mut self) -> Result<()> {
        // SAFETY: `&mut self` and the one stream order the calls.
        unsafe { self.enqueue_barrier(self.side.stream()) }?;
        self.synchronize()
    }

    /// Waits for the collectives above, and gives the error of any that failed.
    pub fn synchronize(&self) -> Result<()> {
        self.device().wait_for(self.side.stream())?;
        self.check()
    }

    fn is_on_cpu(&self) -> bool {
        self.device().platform() == Platform::Host
    }

    fn usable(&self, (address, length, on_cpu): Parts) -> Result<(u64, u64)> {
        ensure!(
            on_cpu == self.is_on_cpu(),
            InvalidArgument,
            "the array is not on this rank's device; on a GPU, use one of its buffers"
        );
        Ok((address, length as u64))
    }

    fn typed<T: Element>(
        &mut self,
        op: Op,
        input: Parts,
        output: Parts,
        reduce: Reduce,
    ) -> Result<()> {
        let ((input, numel), (output, room)) = (self.usable(input)?, self.usable(output)?);
        let world = u64::from(self.world_size());
        let fits = match op {
            Op::ReduceScatter => room * world == numel,
            Op::AllGather => room == numel * world,
            _ => room == numel,
        };
        ensure!(
            fits,
            InvalidArgument,
            "an output of {room} elements does not suit an input of {numel} in a {} among {world} ranks",
            op.name()
        );
        let request = Request { op, input, output, numel, dtype: T::DTYPE, reduce, kernel: None };
        // SAFETY: the lengths are right. A slice is done with when the call returns, and a buffer waits
        // for its device before it goes. `&mut self` and the one stream order the calls.
        unsafe { self.enqueue(&request, self.side.stream()) }
    }
}
