//! What the emulator can tell that a driver cannot see.

use ehca_driver::device::{Counters, Grh, Kind, Mistake, Packet, QpStatus, RingKind, Syndrome};

use super::{Call, Function, Reach};
use crate::error::{Outcome, fail};
use crate::show;
use crate::types::{NUMBER, Type, one_of};
use crate::value::Value;

choices! {
    PACKET_KIND = "packet_kind", PACKET_KINDS: Kind {
        SEND => Kind::Send,
        WRITE => Kind::Write,
        READ_REQUEST => Kind::ReadRequest,
        READ_RESPONSE => Kind::ReadResponse,
        ACKNOWLEDGE => Kind::Acknowledge,
        ATOMIC_ACKNOWLEDGE => Kind::AtomicAcknowledge,
        COMPARE_SWAP => Kind::CompareSwap,
        FETCH_ADD => Kind::FetchAdd,
    }
}

choices! {
    SYNDROME = "syndrome", SYNDROMES: Syndrome {
        ACK => Syndrome::Ack,
        RNR => Syndrome::Rnr(0),
        SEQUENCE_ERROR => Syndrome::SequenceError,
        INVALID_REQUEST => Syndrome::InvalidRequest,
        ACCESS_ERROR => Syndrome::AccessError,
        OPERATION_ERROR => Syndrome::OperationError,
    }
}

choices! {
    RING = "ring_kind", RINGS: RingKind {
        SEND => RingKind::Send,
        RECEIVE => RingKind::Receive,
        CQ => RingKind::Completion,
        EQ => RingKind::Event,
    }
}

fn place_in<T>(choices: &[T], value: &T) -> u64 {
    let is_it = |choice| std::mem::discriminant(choice) == std::mem::discriminant(value);
    choices.iter().position(is_it).unwrap_or(choices.len()) as u64
}

fn half(gid: [u8; 16], index: usize) -> u64 {
    u64::from_be_bytes(gid.as_chunks().0[index])
}

record! {
    PACKET = "packet", fn packet(packet: Packet, grh: Grh) {
        kind: one_of(PACKET_KIND) => place_in(PACKET_KINDS, &packet.kind),
        slid: NUMBER => packet.slid,
        dlid: NUMBER => packet.dlid,
        service_level: NUMBER => packet.service_level,
        pkey: NUMBER => packet.pkey,
        destination_qp: NUMBER => packet.destination_qp,
        psn: NUMBER => packet.psn.get(),
        migrated: NUMBER => packet.migrated,
        length: NUMBER => packet.length,
        syndrome: one_of(SYNDROME) => place_in(SYNDROMES, &packet.syndrome),
        address: NUMBER => packet.address,
        rkey: NUMBER => packet.rkey,
        dma_length: NUMBER => packet.dma_length,
        grh: NUMBER => packet.grh.is_some(),
        traffic_class: NUMBER => grh.traffic_class,
        flow_label: NUMBER => grh.flow_label,
        hop_limit: NUMBER => grh.hop_limit,
        source_prefix: NUMBER => half(grh.source_gid, 0),
        source_guid: NUMBER => half(grh.source_gid, 1),
        destination_prefix: NUMBER => half(grh.destination_gid, 0),
        destination_guid: NUMBER => half(grh.destination_gid, 1),
    }
}

record! {
    INSPECTION = "inspection", fn inspection(qp: &QpStatus) {
        number: NUMBER => qp.number,
        handle: NUMBER => qp.handle,
        sends: NUMBER => qp.sends,
        receives: NUMBER => qp.receives,
        retries: NUMBER => qp.retries,
        stall: Type::Text => qp.stall.as_deref().unwrap_or(""),
        refusal: Type::Text => qp.last_refusal.as_deref().unwrap_or(""),
    }
}

record! {
    COUNTERS = "counters", fn counters(counters: Counters) {
        hypercalls: NUMBER => counters.hypercalls,
        doorbells: NUMBER => counters.doorbells,
        packets_sent: NUMBER => counters.packets_sent,
        packets_received: NUMBER => counters.packets_received,
        packets_dropped: NUMBER => counters.packets_dropped,
        bytes_sent: NUMBER => counters.bytes_sent,
        bytes_received: NUMBER => counters.bytes_received,
        completions: NUMBER => counters.completions,
        interrupts: NUMBER => counters.interrupts,
        mistakes: NUMBER => counters.mistakes,
    }
}

record! {
    MISTAKE = "mistake", fn mistake(mistake: &Mistake) {
        place: Type::Text => mistake.place.as_str(),
        resource: Type::Text => mistake.resource.as_str(),
        rule: Type::Text => mistake.rule.as_str(),
        cure: Type::Text => mistake.cure.as_str(),
        count: NUMBER => mistake.count,
    }
}

pub(super) fn functions() -> Vec<Function> {
    let of_packets = |name, run| {
        let function = Function::new(name, run).takes("qp", Type::QpPage);
        function
            .may_take("kind", one_of(PACKET_KIND))
            .choice()
            .reach(Reach::Packets)
    };
    vec![
        Function::new("print", print)
            .about("Prints values on one line, decoded. An adapter or a queue shows its registers that are not 0.")
            .many("values", Type::Any),
        Function::new("status", status)
            .about("Prints what `ehca status` does.")
            .reach(Reach::Subnet),
        Function::new("dump", dump)
            .about("Prints a ring, decoded. `status()` lists the queues' numbers.")
            .takes("adapter", Type::Adapter)
            .takes("ring", one_of(RING))
            .choice()
            .takes("number", NUMBER)
            .most(u32::MAX)
            .reach(Reach::Subnet),
        Function::new("inspect", |call| Ok(inspection(&call.world.qp_status(&call.get("qp").page())?)))
            .about("A queue pair's counts, why it is stalled, and why it last refused a packet.")
            .takes("qp", Type::QpPage)
            .gives(INSPECTION)
            .reach(Reach::Subnet),
        Function::new("counters", |call| Ok(counters(call.world.adapter_status(&call.get("adapter").adapter())?.counters)))
            .about("An adapter's totals.")
            .takes("adapter", Type::Adapter)
            .gives(COUNTERS)
            .reach(Reach::Subnet),
        Function::new("mistake", take_mistake)
            .about("The oldest report of a driver mistake that has not been taken yet. It fails if there is none.")
            .takes("adapter", Type::Adapter)
            .gives(MISTAKE)
            .reach(Reach::Subnet),
        of_packets("packet", |call| match sent(call)? {
            Some((last, _)) => Ok(packet(last, last.grh.unwrap_or_default())),
            None => fail!("the queue pair has sent no such packet"),
        })
        .about("The headers of the latest packet that a queue pair sent, or of the latest of one kind.")
        .gives(PACKET),
        of_packets("packets", |call| Ok(sent(call)?.map_or(0, |(_, count)| count).into()))
            .about("How many it has sent, lost and repeated ones included.")
            .gives(NUMBER),
        Function::new("trace", trace)
            .about("Prints everything that the adapters do from now on. `trace(0)` stops that.")
            .may_take("on", NUMBER)
            .reach(Reach::Packets),
    ]
}

fn print(call: &mut Call<'_>) -> Outcome<Value> {
    let parts = call
        .each("values")
        .map(|(value, ty)| show::value(value, ty));
    let line = parts.collect::<Outcome<Vec<_>>>()?.join(" ");
    Ok(writeln!(call.out, "{line}")?.into())
}

fn status(call: &mut Call<'_>) -> Outcome<Value> {
    Ok(write!(call.out, "{}", call.world.status()?)?.into())
}

fn dump(call: &mut Call<'_>) -> Outcome<Value> {
    let kind = call.chosen("ring", RINGS).expect("it must be given");
    let dump = (call.get("adapter").adapter()).dump(kind, call.get("number").number() as u32)?;
    Ok(write!(call.out, "{dump}")?.into())
}

fn take_mistake(call: &mut Call<'_>) -> Outcome<Value> {
    let adapter = call.get("adapter").adapter();
    match call.world.take_mistake(&adapter)? {
        Some(found) => Ok(mistake(&found)),
        None => fail!("the adapter has no new mistake to report"),
    }
}

fn sent(call: &mut Call<'_>) -> Outcome<Option<(Packet, u64)>> {
    let (page, kind) = (call.get("qp").page(), call.chosen("kind", PACKET_KINDS));
    let (adapter, qp) = (page.adapter.index()?, call.world.qp_status(&page)?.number);
    Ok(call.world.own().sent(adapter, qp, kind))
}

fn trace(call: &mut Call<'_>) -> Outcome<Value> {
    call.world.own().prints_trace = call.or("on", 1) != 0;
    Ok(Value::Nothing)
}
