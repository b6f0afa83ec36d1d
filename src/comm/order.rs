//! Keeps a communicator's calls in order across streams, and knows when they have finished.
//!
//! An event is recorded after every call, and a call on another stream first waits for it. Recording
//! only when the stream changes would be cheaper, but the old stream may have been destroyed by then,
//! and the new call would also wait for whatever else the application had queued there.
//!
//! The calls of one graph capture are chained in the same way, which adds only edges to the graph.
//! r4d never sees a replay, so the graph also gets one node that records an event after its last call.

use std::collections::VecDeque;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::Result;
use crate::platform::{Device, Event, EventNode, Stream, StreamState};
use crate::settings;

/// Calls stay chained in this many captures that are under way at once.
const MOST_CAPTURES: usize = 8;

/// The events of closed communicators' graphs, by device id. They are reused and never destroyed,
/// since the application may still hold those graphs.
static SPARE_REPLAY_EVENTS: Mutex<Vec<(u64, Box<dyn Event>)>> = Mutex::new(Vec::new());

/// How many launches a communicator has made. A call makes one or more.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub enqueued: u64,
    /// Of those, how many are known to have finished. They finish in order.
    pub finished: u64,
    pub captured: u64,
}

/// An event, which follows the first `count` launches.
struct Mark {
    event: Box<dyn Event>,
    count: u64,
}

struct Capture {
    id: u64,
    /// Of its latest call, which `event` follows.
    stream: Stream,
    event: Box<dyn Event>,
    node: Option<EventNode>,
}

struct State {
    counts: Counts,
    /// Calls record the first. The second stays where it was, so that `finished` can advance even
    /// if the application never lets the stream run dry.
    marks: [Mark; 2],
    /// The id of the latest call's stream.
    stream: Option<u64>,
    /// The latest comes first.
    captures: VecDeque<Capture>,
    /// Every replay records it, except those of a graph that has no event node.
    replay_event: Option<Box<dyn Event>>,
    has_graph_without_event: bool,
}

pub struct Order {
    device: &'static dyn Device,
    adds_event_nodes: bool,
    state: Mutex<State>,
}

impl Order {
    pub fn new(device: &'static dyn Device) -> Result<Self> {
        let mark = || device.event().map(|event| Mark { event, count: 0 });
        let state = State {
            counts: Counts::default(),
            marks: [mark()?, mark()?],
            stream: None,
            captures: VecDeque::new(),
            replay_event: None,
            has_graph_without_event: false,
        };
        Ok(Self { device, adds_event_nodes: settings::graph_events()?, state: state.into() })
    }

    /// Runs `launch`, which enqueues kernels on `stream`, so that those follow the earlier calls.
    /// It is told whether the stream is being captured.
    #[inline]
    pub fn enqueue(&self, stream: Stream, launch: impl FnOnce(bool) -> Result<()>) -> Result<()> {
        let mut state = self.state.lock();
        let stream_state = self.device.stream_state(stream)?;
        match stream_state {
            StreamState::Running { id } if id.is_some() && id == state.stream => {}
            StreamState::Running { .. } => state.wait_for_last_call(stream)?,
            StreamState::Capturing { capture } => self.join_capture(&mut state, capture, stream)?,
        }
        // Even a call that fails may have launched some of its kernels.
        let launched = launch(matches!(stream_state, StreamState::Capturing { .. }));
        let recorded = match stream_state {
            StreamState::Running { id } => state.record(stream, id),
            StreamState::Capturing { .. } => self.record_in_capture(&mut state, stream),
        };
        launched.and(recorded)
    }

    /// Puts the capture first, and makes `stream` wait for its latest call.
    #[cold]
    fn join_capture(&self, state: &mut State, id: u64, stream: Stream) -> Result<()> {
        let index = state.captures.iter().position(|capture| capture.id == id);
        let capture = match index.and_then(|index| state.captures.remove(index)) {
            Some(capture) => capture,
            None => Capture { id, stream, event: self.device.event()?, node: None },
        };
        let waited =
            if capture.stream == stream { Ok(()) } else { capture.event.make_wait(stream) };
        state.captures.truncate(MOST_CAPTURES - 1);
        state.captures.push_front(capture);
        waited
    }

    #[cold]
    fn record_in_capture(&self, state: &mut State, stream: Stream) -> Result<()> {
        state.counts.captured += 1;
        let capture = &mut state.captures[0];
        if self.adds_event_nodes && !state.has_graph_without_event {
            if state.replay_event.is_none() {
                state.replay_event = self.spare_replay_event().or_else(|| self.device.event().ok());
            }
            let event = state.replay_event.as_ref();
            capture.node = event.and_then(|event| event.record_in_replays(stream, capture.node));
        }
        state.has_graph_without_event |= capture.node.is_none();
        capture.event.record(stream)?;
        capture.stream = stream;
        Ok(())
    }

    fn spare_replay_event(&self) -> Option<Box<dyn Event>> {
        let mut spares = SPARE_REPLAY_EVENTS.lock();
        let index = spares.iter().position(|(device_id, _)| *device_id == self.device.id())?;
        Some(spares.swap_remove(index).1)
    }

    /// It does not wait.
    pub fn poll(&self) -> Result<Counts> {
        let state = &mut *self.state.lock();
        for mark in &state.marks {
            if mark.count > state.counts.finished && mark.event.is_done()? {
                state.counts.finished = mark.count;
            }
        }
        if state.marks[1].count <= state.counts.finished {
            state.marks.swap(0, 1);
        }
        Ok(state.counts)
    }

    /// Waits for the calls that were enqueued outside a capture, and calls `meanwhile` now and then.
    pub fn wait_for_calls(&self, meanwhile: &mut dyn FnMut()) -> Result<()> {
        let enqueued = self.state.lock().counts.enqueued;
        wait_until(|| Ok(self.poll()?.finished >= enqueued), meanwhile)
    }

    /// Waits for the graph replays that have been launched, and calls `meanwhile` now and then.
    pub fn wait_for_replays(&self, meanwhile: &mut dyn FnMut()) -> Result<()> {
        if self.state.lock().has_graph_without_event {
            return self.device.synchronize();
        }
        let is_done =
            || self.state.lock().replay_event.as_ref().map_or(Ok(true), |event| event.is_done());
        wait_until(is_done, meanwhile)
    }
}

impl State {
    #[cold]
    fn wait_for_last_call(&self, stream: Stream) -> Result<()> {
        let last = self.marks.iter().max_by_key(|mark| mark.count).expect("there are two");
        if last.count > self.counts.finished { last.event.make_wait(stream) } else { Ok(()) }
    }

    #[inline]
    fn record(&mut self, stream: Stream, id: Option<u64>) -> Result<()> {
        self.marks[0].event.record(stream)?;
        self.counts.enqueued += 1;
        (self.marks[0].count, self.stream) = (self.counts.enqueued, id);
        Ok(())
    }
}

impl Drop for Order {
    fn drop(&mut self) {
        let event = self.state.get_mut().replay_event.take();
        SPARE_REPLAY_EVENTS.lock().extend(event.map(|event| (self.device.id(), event)));
    }
}

/// The driver's own waits cannot be interrupted, so this polls. Kernels end by their deadline.
fn wait_until(is_done: impl Fn() -> Result<bool>, meanwhile: &mut dyn FnMut()) -> Result<()> {
    let start = Instant::now();
    while !is_done()? {
        meanwhile();
        match start.elapsed() < Duration::from_millis(2) {
            true => thread::yield_now(),
            false => thread::sleep(Duration::from_micros(100)),
        }
    }
    Ok(())
}
