//! Recordings, with their frames and CRCs made right.

use std::io::{Cursor, Read, Seek};
use std::sync::LazyLock;

use ehca_device::{Replay, Subnet};
use miniz_oxide::deflate::compress_to_vec;

use super::hypercalls::misuse;
use super::input::Input;
use super::scene::Scene;

const HEADER: usize = 12;
const FRAME_HEADER: usize = 12;
static CRC: crc::Crc<u32> = crc::Crc::<u32>::new(&crc::CRC_32_ISO_HDLC);

/// The items of one session.
static SAMPLE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut session = [0; 1200];
    fastrand::Rng::with_seed(1).fill(&mut session);
    let file = record(&mut Input(&session));
    let mut frames = &file[HEADER..];
    let mut items = Vec::new();
    while let Some((frame, rest)) = frames.split_first_chunk::<FRAME_HEADER>() {
        let body;
        (body, frames) = rest.split_at(u32::from_be_bytes(frame.as_chunks().0[0]) as usize);
        let (&length, block) = body.split_first_chunk().unwrap();
        items.extend(
            lz4_flex::block::decompress(block, u32::from_be_bytes(length) as usize).unwrap(),
        );
    }
    items
});

/// Replays a changed recording, or a true one, which must match. Counts the events that run.
pub fn recordings(bytes: &[u8]) -> u64 {
    let input = &mut Input(bytes);
    let mut file = match input.below(8) {
        0 => {
            let mut replay = Replay::open(Cursor::new(record(input))).unwrap();
            // A trace looks at memory too, and must change nothing.
            let _trace = replay.subnet().trace();
            replay.finish().unwrap();
            return replay.events();
        }
        1 => file_of(2, input.0),
        2 => file_of(2, &compress(input.0)),
        3 => file_of(1, &compress_to_vec(&edit(SAMPLE.clone(), input), 0)),
        _ => file_of(2, &compress(&edit(SAMPLE.clone(), input))),
    };
    input.scramble(&mut file);
    let Ok(mut replay) = Replay::open(Cursor::new(file)) else {
        return 0;
    };
    // It goes on past a mismatch, so that what follows meets a state that it does not expect.
    loop {
        let words = match replay.next_event() {
            Ok(Some(event)) => event.to_string(),
            Err(error @ ehca_device::ReplayError::Mismatch { .. }) => error.to_string(),
            _ => return replay.events(),
        };
        assert!(!words.is_empty());
    }
}

fn record(input: &mut Input) -> Vec<u8> {
    let (subnet, mut file) = (Subnet::new(), super::raw::memfd(0));
    subnet.record(file.try_clone().unwrap()).unwrap();
    let mut scene = Scene::new(subnet, input);
    misuse(&mut scene, input);
    scene.finish();
    scene.subnet.end_recording().unwrap();
    let mut bytes = Vec::new();
    file.rewind().unwrap();
    file.read_to_end(&mut bytes).unwrap();
    bytes
}

fn edit(mut items: Vec<u8>, input: &mut Input) -> Vec<u8> {
    for _ in 0..=input.below(8) {
        let at = input.below(items.len() as u64) as usize;
        match input.below(4) {
            0 => items[at] = input.byte(),
            // The top bit is what gives a number its length, so the items keep their bounds.
            1 | 2 => items[at] ^= input.byte() & 0x7f,
            _ => {
                let length = input.below(10) as usize;
                let longer = input.take(length).iter().map(|byte| byte | 0x80);
                items.splice(at..at, longer);
            }
        }
    }
    items
}

/// The body of a frame of version 2.
fn compress(items: &[u8]) -> Vec<u8> {
    let length = (items.len() as u32).to_be_bytes();
    [&length[..], &lz4_flex::block::compress(items)].concat()
}

/// A recording of one frame.
fn file_of(version: u32, body: &[u8]) -> Vec<u8> {
    let length = (body.len() as u32).to_be_bytes();
    let crcs = [&length[..], body].map(|part| CRC.checksum(part).to_be_bytes());
    [
        b"EHCAREC\0",
        &version.to_be_bytes()[..],
        &length,
        crcs.as_flattened(),
        body,
    ]
    .concat()
}
