//! A trace as a picture: Chrome's trace event format, which Perfetto opens.
//!
//! The format has processes and threads. Here a process is a queue pair, or an adapter's own events.
//! Its first thread holds what takes no time. The others hold requests, which may overlap, so each
//! request takes the first thread that is free.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, Write};

use ehca_device::{Packet, Subnet, TraceEvent, Traced};
use ehca_mmio::work::Operation;
use serde_json::{Value, json};

/// Many events share one moment, so each is drawn at least this many nanoseconds after the last.
const SPACING: u64 = 10;
const MOMENTS: u32 = 0;
/// Lanes for receives are numbered from here, which puts them below those for sends.
const RECEIVE_LANES: u32 = 1 << 20;

struct Request {
    start: u64,
    lane: u32,
    /// Its operation and its id. A recording holds an entry only from when the adapter has read it.
    name: Option<(Operation, u64)>,
}

/// The open requests of a work queue, oldest first.
#[derive(Default)]
struct Queue {
    open: VecDeque<Request>,
    free_lanes: BTreeSet<u32>,
    lanes: u32,
}

#[derive(Default)]
struct Track {
    process: usize,
    sends: Queue,
    receives: Queue,
}

pub(super) struct Timeline<W> {
    out: Events<W>,
    /// By adapter and queue pair.
    tracks: BTreeMap<(usize, Option<u32>), Track>,
    adapters_by_lid: BTreeMap<u16, usize>,
    now: u64,
    arrows: u64,
}

/// The JSON array, written as it grows.
struct Events<W> {
    out: W,
    is_empty: bool,
}

impl<W: Write> Events<W> {
    fn push(&mut self, event: &Value) -> io::Result<()> {
        let separator = if std::mem::take(&mut self.is_empty) {
            ""
        } else {
            ","
        };
        writeln!(self.out, "{separator}{event}")
    }

    fn name_lane(&mut self, process: usize, lane: u32, name: &str) -> io::Result<()> {
        self.push(&json!({"ph": "M", "name": "thread_name", "pid": process, "tid": lane, "args": {"name": name}}))
    }

    fn slice(
        &mut self,
        (process, lane): (usize, u32),
        [start, end]: [u64; 2],
        name: &str,
        args: Value,
    ) -> io::Result<()> {
        let (ts, dur) = (microseconds(start), microseconds(end - start));
        self.push(&json!({"ph": "X", "name": name, "pid": process, "tid": lane, "ts": ts, "dur": dur, "args": args}))
    }

    fn request(
        &mut self,
        process: usize,
        request: &Request,
        end: u64,
        outcome: &str,
    ) -> io::Result<()> {
        let name = match request.name {
            Some((operation, id)) => format!("{operation} {id:#x}"),
            None => "not read yet".into(),
        };
        self.slice(
            (process, request.lane),
            [request.start, end],
            &name,
            json!({"outcome": outcome}),
        )
    }
}

fn microseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e3
}

impl<W: Write> Timeline<W> {
    pub(super) fn new(mut out: W) -> io::Result<Self> {
        writeln!(out, r#"{{"displayTimeUnit": "ns", "traceEvents": ["#)?;
        Ok(Self {
            out: Events {
                out,
                is_empty: true,
            },
            tracks: BTreeMap::new(),
            adapters_by_lid: BTreeMap::new(),
            now: 0,
            arrows: 0,
        })
    }

    /// Takes what one event of the recording has caused.
    pub(super) fn add(&mut self, subnet: &Subnet, events: &[TraceEvent]) -> io::Result<()> {
        let dropped = |event: &TraceEvent| match event.what {
            Traced::Dropped { packet, .. } => Some(packet),
            _ => None,
        };
        let mut lost: Vec<Packet> = events.iter().filter_map(dropped).collect();
        for event in events {
            let time = u64::try_from(event.time.as_nanos()).unwrap_or(u64::MAX);
            // Far beyond any real run, and it leaves room for the spacing.
            self.now = time.min(1 << 62).max(self.now + SPACING);
            match (&event.what, event.work_request) {
                (Traced::Doorbell { register, .. }, _) => {
                    self.begin(event, register.contains("rq"))?
                }
                (&Traced::Fetched { operation, .. }, Some(id)) => {
                    let mut open = self.track(event.adapter, event.qp)?.sends.open.iter_mut();
                    if let Some(request) = open.find(|request| request.name.is_none()) {
                        request.name = Some((operation, id));
                    }
                }
                (
                    &Traced::Completion {
                        operation, status, ..
                    },
                    Some(id),
                ) => {
                    self.complete(event, (operation, id), &status.to_string())?;
                }
                (Traced::Sent { packet }, _) => {
                    let is_lost = lost
                        .iter()
                        .position(|it| it == packet)
                        .map(|at| lost.remove(at));
                    self.send(subnet, event, packet, is_lost.is_some())?;
                }
                _ => _ = self.mark((event.adapter, event.qp), &event.what.to_string())?,
            }
        }
        Ok(())
    }

    fn track(&mut self, adapter: usize, qp: Option<u32>) -> io::Result<&mut Track> {
        let process = self.tracks.len() + 1;
        if !self.tracks.contains_key(&(adapter, qp)) {
            let name =
                format!("hca{adapter}") + &qp.map(|qp| format!(" QP {qp}")).unwrap_or_default();
            self.out.push(
                &json!({"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}}),
            )?;
            self.out.name_lane(process, MOMENTS, "events")?;
        }
        Ok((self.tracks.entry((adapter, qp))).or_insert(Track {
            process,
            ..Track::default()
        }))
    }

    /// Draws something that takes no time, and gives its process.
    fn mark(&mut self, (adapter, qp): (usize, Option<u32>), text: &str) -> io::Result<usize> {
        let (process, times) = (
            self.track(adapter, qp)?.process,
            [self.now, self.now + SPACING - 1],
        );
        let name = text.split([',', '(']).next().unwrap_or(text);
        self.out
            .slice((process, MOMENTS), times, name, json!({"text": text}))?;
        Ok(process)
    }

    fn begin(&mut self, event: &TraceEvent, is_receive: bool) -> io::Result<()> {
        let start = self.now;
        let track = self.track(event.adapter, event.qp)?;
        let (process, (queue, first_lane, name)) = match is_receive {
            true => (
                track.process,
                (&mut track.receives, RECEIVE_LANES, "receives"),
            ),
            false => (track.process, (&mut track.sends, MOMENTS + 1, "sends")),
        };
        let reused = queue.free_lanes.pop_first();
        let lane = reused.unwrap_or(first_lane + queue.lanes);
        queue.lanes += u32::from(reused.is_none());
        queue.open.push_back(Request {
            start,
            lane,
            name: None,
        });
        match reused {
            Some(_) => Ok(()),
            None => self.out.name_lane(process, lane, name),
        }
    }

    /// The unsignalled requests before it end with it.
    fn complete(
        &mut self,
        event: &TraceEvent,
        name: (Operation, u64),
        status: &str,
    ) -> io::Result<()> {
        let track = self.track(event.adapter, event.qp)?;
        let queue = match name.0 {
            Operation::RECV | Operation::RECV_RDMA_WITH_IMM => &mut track.receives,
            _ => &mut track.sends,
        };
        let could_be_it = |request: &Request| request.name.is_none_or(|(_, id)| id == name.1);
        let Some(last) = queue.open.iter().position(could_be_it) else {
            // Its receive came from a shared queue.
            return self
                .mark((event.adapter, event.qp), &event.what.to_string())
                .map(drop);
        };
        queue.open[last].name = Some(name);
        let (process, ended) = (track.process, Vec::from_iter(queue.open.drain(..=last)));
        queue
            .free_lanes
            .extend(ended.iter().map(|request| request.lane));
        for (index, request) in ended.iter().enumerate() {
            let outcome = if index == last { status } else { "unsignalled" };
            self.out.request(process, request, self.now, outcome)?;
        }
        Ok(())
    }

    fn send(
        &mut self,
        subnet: &Subnet,
        event: &TraceEvent,
        packet: &Packet,
        is_lost: bool,
    ) -> io::Result<()> {
        let (text, sent_at) = (event.what.to_string(), self.now);
        let from = self.mark((event.adapter, event.qp), &text)?;
        let Some(receiver) = self.adapter_with(subnet, packet.dlid).filter(|_| !is_lost) else {
            return Ok(());
        };
        let to = (receiver, Some(packet.destination_qp));
        (self.now, self.arrows) = (self.now + SPACING, self.arrows + 1);
        let to = self.mark(to, &text.replacen("sent", "received", 1))?;
        for (phase, process, time) in [("s", from, sent_at), ("f", to, self.now)] {
            self.out.push(&json!({
                "ph": phase, "bp": "e", "cat": "packet", "name": "packet", "id": self.arrows,
                "pid": process, "tid": MOMENTS, "ts": microseconds(time + 1),
            }))?;
        }
        Ok(())
    }

    /// The subnet manager and multicast groups have LIDs too, and no track.
    fn adapter_with(&mut self, subnet: &Subnet, lid: u16) -> Option<usize> {
        if (2..0xc000).contains(&lid) && !self.adapters_by_lid.contains_key(&lid) {
            for adapter in subnet.status().adapters {
                self.adapters_by_lid
                    .extend(adapter.ports.iter().map(|port| (port.lid, adapter.index)));
            }
        }
        self.adapters_by_lid.get(&lid).copied()
    }

    /// Requests that are still open run to the end of the picture.
    pub(super) fn finish(mut self) -> io::Result<()> {
        for track in self.tracks.values() {
            for request in track.sends.open.iter().chain(&track.receives.open) {
                self.out
                    .request(track.process, request, self.now + SPACING, "no completion")?;
            }
        }
        writeln!(self.out.out, "]}}")?;
        self.out.out.flush()
    }
}
