//! Saved state with changed values, and with its length and checksum made right.

use std::time::Duration;

use ehca_device::Subnet;
use rmpv::Value;

use super::hypercalls::misuse;
use super::input::Input;
use super::scene::Scene;

const HEADER: usize = 20;
static CRC: crc::Crc<u32> = crc::Crc::<u32>::new(&crc::CRC_32_ISO_HDLC);

/// Restores changed state of a busy subnet or of one adapter, and goes on with the traffic. Counts the
/// states that are accepted.
pub fn snapshots(bytes: &[u8]) -> u64 {
    let input = &mut Input(bytes);
    let mut scene = Scene::new(Subnet::new(), input);
    let length = input.below(300) as usize;
    match input.below(4) {
        0 => drop(misuse(&mut scene, &mut Input(input.take(length)))),
        _ => (0..length / 6).for_each(|_| scene.act(input)),
    }
    let mut accepted = 0;
    while input.has_more() {
        let (subnet, adapter) = (scene.subnet.clone(), scene.guests[0].adapter.clone());
        let is_whole = input.flag();
        if !is_whole {
            adapter.stop();
        }
        let save = || {
            if is_whole {
                subnet.save()
            } else {
                adapter.save()
            }
        };
        let restore = |bytes: &[u8]| match is_whole {
            true => subnet.restore(bytes),
            false => adapter.restore(bytes),
        };
        let (saved, before) = (save().unwrap(), subnet.save().unwrap());
        if restore(&edit(&saved, input)).is_err() {
            assert!(
                subnet.save().unwrap() == before,
                "a refusal has changed something"
            );
            restore(&saved).expect("true state is always accepted");
        } else {
            accepted += 1;
        }
        _ = adapter.start();
        (0..input.below(16)).for_each(|_| scene.act(input));
        subnet.step(subnet.now() + Duration::from_millis(10));
        assert!(!subnet.status().to_string().is_empty());
        subnet.restore(&before).unwrap();
        _ = adapter.start();
    }
    accepted
}

fn edit(saved: &[u8], input: &mut Input) -> Vec<u8> {
    let (header, mut body) = saved.split_at(HEADER);
    let mut tree = rmpv::decode::read_value(&mut body).unwrap();
    for _ in 0..input.pick(&[1, 1, 1, 2, 3]) {
        let mut place = input.below(size(&mut tree));
        change_at(&mut tree, &mut place, input);
    }
    let mut body = Vec::new();
    rmpv::encode::write_value(&mut body, &tree).unwrap();
    input.scramble(&mut body);
    let words = [body.len() as u32, CRC.checksum(&body)].map(u32::to_be_bytes);
    [&header[..12], words.as_flattened(), &body].concat()
}

fn children(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Map(members) => members.iter_mut().map(|(_, member)| member).collect(),
        _ => Vec::new(),
    }
}

/// A change to a name or to a structure gets no further than the parser, so those are left to `scramble`.
fn is_changeable(value: &Value) -> bool {
    !matches!(value, Value::Map(_) | Value::String(_))
}

fn size(value: &mut Value) -> u64 {
    u64::from(is_changeable(value)) + children(value).into_iter().map(size).sum::<u64>()
}

/// Changes the value that has this place in the tree, and says whether it was within `value`.
fn change_at(value: &mut Value, place: &mut u64, input: &mut Input) -> bool {
    if *place > 0 || !is_changeable(value) {
        *place -= u64::from(is_changeable(value));
        return (children(value).into_iter()).any(|child| change_at(child, place, input));
    }
    match value {
        Value::Boolean(flag) => *flag ^= true,
        Value::Integer(number) => {
            let old = number.as_u64().unwrap_or(0);
            // The width of a member is not stored, so most changes keep to that of its value.
            let bits = (old.max(0xff).ilog2() + 1).next_power_of_two();
            let near = old.wrapping_add(input.pick(&[1, 2, !0, !1])) & u64::MAX >> (64 - bits);
            let flipped = old ^ 1 << input.below(bits.into());
            let choices = [near, near, flipped, input.number()];
            *value = input.pick(&choices).into();
        }
        Value::Nil => *value = input.number().into(),
        Value::Array(items) if !items.is_empty() && input.flag() => {
            items.push(items[input.below(items.len() as u64) as usize].clone());
        }
        Value::Array(items) => drop(items.pop()),
        Value::Binary(bytes) if input.flag() => bytes.truncate(bytes.len().saturating_sub(8)),
        Value::Binary(bytes) if !bytes.is_empty() => {
            let at = input.below(bytes.len() as u64) as usize;
            bytes[at] = input.byte();
        }
        _ => *value = Value::Nil,
    }
    true
}
