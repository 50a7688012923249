//! The driver's streams and events.

use std::ffi::c_uint;
use std::time::Instant;

use super::state::{Device, Library::Driver, Record};
use super::{Handle, Out, Status, log, put};
use crate::Result;
use crate::error::error;

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<Handle>, _flags: c_uint) -> Status {
    Driver.call("cuStreamCreate", |device| put(stream, device.streams.insert(())))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Status {
    Driver.call("cuStreamDestroy", |device| device.streams.remove(stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    log::wait("cuStreamSynchronize");
    Driver.call("cuStreamSynchronize", |device| device.check_stream(stream).and(device.wait_for_all()))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: c_uint) -> Status {
    Driver.call("cuStreamWaitEvent", |device| device.check_stream(stream).and(device.events.get(event).map(drop)))
}

/// No stream is ever being captured into a graph.
#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: Handle, status: Out<c_uint>) -> Status {
    Driver.call("cuStreamIsCapturing", |device| device.check_stream(stream).and_then(|()| put(status, 0)))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<Handle>, _flags: c_uint) -> Status {
    Driver.call("cuEventCreate", |device| put(event, device.events.insert(None)))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> Status {
    Driver.call("cuEventDestroy", |device| device.events.remove(event).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Status {
    Driver.call("cuEventRecord", |device| {
        *device.events.get(event)? = Some(Record { time: Instant::now(), copies: device.pinned.started() });
        device.check_stream(stream)
    })
}

/// Counts as the host's wait for all work that was queued before the event.
fn complete(device: &mut Device, event: Handle) -> Result {
    let copies = device.events.get(event)?.map_or(0, |record| record.copies);
    device.pinned.wait(copies)
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Handle) -> Status {
    Driver.call("cuEventQuery", |device| complete(device, event))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Handle) -> Status {
    log::wait("cuEventSynchronize");
    Driver.call("cuEventSynchronize", |device| complete(device, event))
}

/// The time that the interpreter took, which says nothing about a GPU.
#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: Handle, end: Handle) -> Status {
    Driver.call("cuEventElapsedTime", |device| {
        let mut record =
            |event| device.events.get(event)?.ok_or_else(|| error!(Invalid, "an event was never recorded"));
        put(milliseconds, record(end)?.time.duration_since(record(start)?.time).as_secs_f32() * 1e3)
    })
}
