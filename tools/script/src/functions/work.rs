//! Posting work, and collecting completions and events.

use ehca_driver::{
    Completion, CompletionFlags, Data, Event, Notify, Operation, Remote, Sge, Status, Work,
};

use super::{Call, Cq, Function};
use crate::error::{Outcome, fail};
use crate::memory::Store;
use crate::types::{NUMBER, Type, named, one_of};
use crate::value::Value;

record! {
    COMPLETION = "completion", fn completion(completion: Completion) {
        id: NUMBER => completion.id,
        status: named(Status::CONSTANTS) => completion.status.0,
        operation: named(Operation::CONSTANTS) => completion.operation.0,
        length: NUMBER => completion.length,
        qp: NUMBER => completion.qp,
        flags: named(CompletionFlags::CONSTANTS) => completion.flags.bits(),
        immediate: NUMBER => completion.immediate.unwrap_or(0),
        source_qp: NUMBER => completion.source_qp,
        source_lid: NUMBER => completion.source_lid,
    }
}

/// What an event is about, if it is of this kind.
macro_rules! subject {
    ($event:ident, $kind:ident.$member:ident) => {
        match $event {
            Event::$kind { $member } => Some(u64::from($member)),
            _ => None,
        }
    };
}

choices! {
    EVENT_KIND = "event_kind", EVENTS: fn(Event) -> Option<u64> {
        COMPLETION => |event| subject!(event, Completion.cq),
        CQ_ERROR => |event| subject!(event, CqError.cq),
        PATH_MIGRATED => |event| subject!(event, PathMigrated.qp),
        COMMUNICATION_ESTABLISHED => |event| subject!(event, CommunicationEstablished.qp),
        SQ_DRAINED => |event| subject!(event, SendQueueDrained.qp),
        QP_ERROR => |event| subject!(event, QpError.qp),
        PORT_ACTIVE => |event| subject!(event, PortActive.port),
        PORT_DOWN => |event| subject!(event, PortDown.port),
        PORT_CHANGED => |event| subject!(event, PortChanged.port),
        OTHER => |event| subject!(event, Other.entry).or(Some(0)),
    }
}

record! {
    EVENT = "event", fn event(kind: u64, number: u64) {
        kind: one_of(EVENT_KIND) => kind,
        number: NUMBER => number,
    }
}

pub(super) fn functions() -> Vec<Function> {
    let posts = |name, run| {
        Function::new(name, run)
            .takes("qp", Type::Qp)
            .takes("memory", Type::Memory)
    };
    let keyed = |function: Function| {
        function
            .option("id", NUMBER)
            .option("lkey", NUMBER)
            .most(u32::MAX)
    };
    let request = |function| {
        keyed(function)
            .option("signalled", NUMBER)
            .option("fence", NUMBER)
    };
    let message = |function| {
        (request(function).option("immediate", NUMBER).most(u32::MAX)).option("solicited", NUMBER)
    };
    vec![
        keyed(posts("receive", receive)).about("Posts a receive. `lkey` replaces the buffer's key."),
        message(posts("send", |call| {
            let peer = call.get("qp").qp().peer.get();
            post(call, &peer, |data, peer| match peer {
                Some((address, qp, qkey)) => Work::datagram(data, address, *qp, *qkey),
                None => Work::send(data),
            })
        }))
        .about("Posts a send, signalled by default. Text and other bytes that are in no buffer go inline, up to 64."),
        message(posts("write", |call| post(call, &place(call, "to")?, |data, to| Work::write(data, *to))).takes("to", Type::Remote))
            .about("Posts an RDMA write to the start of a peer's buffer, or to a remote()."),
        request(posts("read", |call| post(call, &place(call, "from")?, |data, from| Work::read(data, *from))).takes("from", Type::Remote))
            .about("Posts an RDMA read of as many bytes as `memory` holds."),
        request(posts("fetch_add", fetch_add).takes("at", Type::Remote).takes("add", NUMBER))
            .about("Posts an atomic addition. The old value goes to `memory`, which is 8 bytes."),
        request(posts("compare_swap", compare_swap).takes("at", Type::Remote).takes("compare", NUMBER).takes("swap", NUMBER))
            .about("Posts an atomic compare and swap, likewise."),
        Function::new("poll", poll)
            .about("Waits for the next completion of a completion queue, or of a queue pair's, whatever its status.")
            .takes("cq", Type::Cq)
            .option("within", Type::Time)
            .gives(COMPLETION),
        Function::new("ready", ready)
            .about("1 if poll() would give a completion at once, and otherwise 0.")
            .takes("cq", Type::Cq)
            .gives(NUMBER),
        Function::new("arm", arm)
            .about("Asks for one event at the next completion, or at the next solicited one.")
            .takes("cq", Type::Cq)
            .option("solicited", NUMBER),
        Function::new("event", next_event)
            .about("Waits for an adapter's next event. Its `number` is a queue pair's number, a completion queue's id or a port.")
            .takes("adapter", Type::Driven)
            .option("within", Type::Time)
            .gives(EVENT),
    ]
}

/// The place that a buffer or a `remote()` names.
fn place(call: &Call<'_>, name: &str) -> Outcome<Remote> {
    if let Value::Record(items) = call.get(name) {
        let (address, key) = (items[0].number(), items[1].number() as u32);
        return Ok(Remote { address, key });
    }
    let (qp, view) = (call.get("qp").qp(), call.get(name).memory());
    if (qp.peer_adapter.borrow().iter()).any(|peer| view.is_buffer_elsewhere(peer)) {
        fail!("`{name}` is not a buffer of the peer's adapter");
    }
    Ok(view.buffer()?.remote(view.start))
}

fn sge(call: &Call<'_>) -> Outcome<Sge> {
    let view = call.get("memory").memory();
    if view.is_buffer_elsewhere(&call.get("qp").page().adapter) {
        fail!("`memory` is not a buffer of the queue pair's own adapter");
    }
    let sge = view.buffer()?.sge(view.start..view.start + view.length);
    let key = call.or("lkey", sge.key.into()) as u32;
    Ok(Sge { key, ..sge })
}

fn receive(call: &mut Call<'_>) -> Outcome<Value> {
    Ok((call
        .get("qp")
        .qp()
        .queue
        .post_receive(call.or("id", 0), &[sge(call)?])?)
    .into())
}

fn post<T>(
    call: &Call<'_>,
    target: &T,
    make: impl for<'a> Fn(Data<'a>, &'a T) -> Work<'a>,
) -> Outcome<Value> {
    let view = call.get("memory").memory();
    let data = match &*view.store {
        Store::Constant(bytes) if call.given("lkey").is_none() => {
            Data::Inline(&bytes[view.start..][..view.length])
        }
        _ => sge(call)?.into(),
    };
    let mut work = make(data, target)
        .id(call.or("id", 0))
        .signalled(call.or("signalled", 1) != 0)
        .fenced(call.is_on("fence"))
        .solicited(call.is_on("solicited"));
    if let Some(immediate) = call.number("immediate") {
        work = work.immediate(immediate as u32);
    }
    Ok(call.get("qp").qp().queue.post(work)?.into())
}

fn fetch_add(call: &mut Call<'_>) -> Outcome<Value> {
    let add = call.get("add").number();
    post(call, &place(call, "at")?, |old, at| {
        Work::fetch_add(old, *at, add)
    })
}

fn compare_swap(call: &mut Call<'_>) -> Outcome<Value> {
    let (compare, swap) = (call.get("compare").number(), call.get("swap").number());
    post(call, &place(call, "at")?, |old, at| {
        Work::compare_swap(old, *at, compare, swap)
    })
}

fn take(cq: &Cq) -> Outcome<Option<Completion>> {
    match cq.peeked.take() {
        None => Ok(cq.queue.poll()?),
        peeked => Ok(peeked),
    }
}

fn poll(call: &mut Call<'_>) -> Outcome<Value> {
    let (cq, patience) = (call.get("cq").cq(), call.patience());
    match call.world.until(patience, call.out, || take(&cq))? {
        Some(found) => Ok(completion(found)),
        None => fail!("no completion came within {patience:?}"),
    }
}

fn ready(call: &mut Call<'_>) -> Outcome<Value> {
    let cq = call.get("cq").cq();
    cq.peeked.set(take(&cq)?);
    Ok(cq.peeked.get().is_some().into())
}

fn arm(call: &mut Call<'_>) -> Outcome<Value> {
    let notify = if call.is_on("solicited") {
        Notify::Solicited
    } else {
        Notify::Any
    };
    Ok(call.get("cq").cq().queue.arm(notify)?.into())
}

fn next_event(call: &mut Call<'_>) -> Outcome<Value> {
    let (adapter, patience) = (call.get("adapter").adapter(), call.patience());
    let next = || Ok(adapter.driver().next_event()?);
    let Some(found) = call.world.until(patience, call.out, next)? else {
        fail!("no event came within {patience:?}");
    };
    let record = (0..)
        .zip(EVENTS)
        .find_map(|(kind, subject)| Some(event(kind, subject(found)?)));
    Ok(record.expect("the last kind takes any"))
}
