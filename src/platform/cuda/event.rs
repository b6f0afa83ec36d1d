//! Events, and what a stream is doing with the work that it is given.

use std::ptr;

use cudarc::driver::sys::{CUevent, CUevent_flags, CUgraph, CUgraphNode, CUresult, CUstream};

use super::context::Context;
use super::driver::{self, call};
use crate::error::{Result, ensure};
use crate::platform::stream::{Event, EventNode, Stream, StreamState};

#[inline]
pub fn stream_state(context: Context, stream: Stream) -> Result<StreamState> {
    let (_entered, raw) = (context.enter_to_enqueue()?, stream.0 as CUstream);
    let (mut status, mut id) = (0u32, 0);
    let (graph, nodes, count) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
    // SAFETY: the application vouches for its stream, and the status is a C enum, in which 0 means
    // that there is no capture.
    unsafe {
        let into = (&raw mut status).cast();
        call!(cuStreamGetCaptureInfo_v2(raw, into, &mut id, graph, nodes, count))?;
        if status != 0 {
            return Ok(StreamState::Capturing { capture: id });
        }
        // A handle would not do. It may be a destroyed stream's, or mean another on each thread.
        call!(cuStreamGetId(raw, &mut id))?;
    }
    Ok(StreamState::Running { id: Some(id) })
}

pub struct CudaEvent {
    context: Context,
    raw: usize,
}

impl CudaEvent {
    pub fn new(context: Context) -> Result<Self> {
        let (_entered, mut raw) = (context.enter()?, ptr::null_mut());
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuEventCreate(&mut raw, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)) }?;
        Ok(Self { context, raw: raw as usize })
    }

    fn raw(&self) -> CUevent {
        self.raw as CUevent
    }

    /// The node is a leaf, so that no kernel waits for it and PDL still joins the kernels.
    fn place_node(&self, stream: Stream, earlier: Option<EventNode>) -> Result<EventNode> {
        let _entered = self.context.enter()?;
        let (graph, kernel) = latest_node(stream)?;
        let mut node = earlier.map_or(ptr::null_mut(), |earlier| earlier.node as CUgraphNode);
        // SAFETY: the graph is under capture, where the driver allows any change but the removal of a
        // node. Both earlier nodes are that graph's, and the pointers are to locals.
        unsafe {
            if let Some(EventNode { after, .. }) = earlier {
                call!(cuGraphAddDependencies(graph, &kernel, &node, 1))?;
                call!(cuGraphRemoveDependencies(graph, &(after as CUgraphNode), &node, 1))?;
            } else {
                // The body of a conditional node would take the node, and then fail to instantiate.
                // The driver refuses to clone such a graph, and shows its kind in no other way.
                let mut clone = ptr::null_mut();
                call!(cuGraphClone(&mut clone, graph))?;
                call!(cuGraphDestroy(clone))?;
                call!(cuGraphAddEventRecordNode(&mut node, graph, &kernel, 1, self.raw()))?;
            }
        }
        Ok(EventNode { node: node as usize, after: kernel as usize })
    }
}

/// The graph that `stream` is capturing, and the node that it has just added.
fn latest_node(stream: Stream) -> Result<(CUgraph, CUgraphNode)> {
    let (mut status, mut graph, mut nodes, mut count) = (0u32, ptr::null_mut(), ptr::null(), 0);
    let (raw, into, id) = (stream.0 as CUstream, (&raw mut status).cast(), ptr::null_mut());
    // SAFETY: the application vouches for its stream, and the pointers are to locals.
    unsafe { call!(cuStreamGetCaptureInfo_v2(raw, into, id, &mut graph, &mut nodes, &mut count)) }?;
    ensure!(count == 1, System, "the capture ends in {count} nodes");
    // SAFETY: the list has one node, and lasts until the next call on that stream.
    Ok((graph, unsafe { *nodes }))
}

impl Event for CudaEvent {
    fn record(&self, stream: Stream) -> Result<()> {
        let _entered = self.context.enter_to_enqueue()?;
        // SAFETY: the event is ours, and the application vouches for its stream.
        unsafe { call!(cuEventRecord(self.raw(), stream.0 as CUstream)) }
    }

    fn make_wait(&self, stream: Stream) -> Result<()> {
        let _entered = self.context.enter_to_enqueue()?;
        // SAFETY: the event is ours, and the application vouches for its stream.
        unsafe { call!(cuStreamWaitEvent(stream.0 as CUstream, self.raw(), 0)) }
    }

    fn is_done(&self) -> Result<bool> {
        let _entered = self.context.enter()?;
        // SAFETY: the event is ours.
        match unsafe { call!(code cuEventQuery(self.raw())) }? {
            code if code == CUresult::CUDA_ERROR_NOT_READY as i32 => Ok(false),
            code => driver::check("cuEventQuery", code).map(|()| true),
        }
    }

    fn record_in_replays(&self, stream: Stream, earlier: Option<EventNode>) -> Option<EventNode> {
        let placed = self.place_node(stream, earlier);
        placed.inspect_err(|cause| log::info!("this graph gets no event node: {cause}")).ok()
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: the event is ours.
            let _ = unsafe { call!(cuEventDestroy_v2(self.raw())) };
        }
    }
}
