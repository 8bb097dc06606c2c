//! What a client controls: its first packet, and every word of its mapping.
#![no_main]

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use rds_proto::MAX_MESSAGE_BYTES;
use rds_proto::client::*;
use rds_proto::memory::Span;

const RING_WORDS: usize = RING_BYTES / 8;
/// Reaches past the last word of the header that the daemon reads.
const HEADER_WORDS: usize = std::mem::offset_of!(Header, library) / 8;

static MEMORY: LazyLock<Vec<AtomicU64>> =
    LazyLock::new(|| (0..MAPPING_BYTES / 8 + 8).map(|_| AtomicU64::new(0)).collect());

/// The daemon's side of a socket: its own cursors, and the calls that it makes on the mapping.
struct Daemon<'a> {
    mapping: Mapping<'a>,
    send_read: u64,
    receive_tail: Tail,
}

impl Daemon<'_> {
    fn drain(&mut self) -> Result<(), RingError> {
        let tail = self.mapping.header.sending.tail.load();
        tail.check(self.send_read)?;
        while let Some(entry) = self.mapping.send_ring.peek(self.send_read, tail)? {
            assert!(self.send_read < entry.next && entry.next <= tail.position);
            assert!(entry.payload.len() <= MAX_MESSAGE_BYTES);
            assert_eq!(Record::decode(entry.record.encode()), Ok(entry.record));
            entry.record.host.is_unicast();
            if let Some((transfer, ticket)) = Outgoing::load(entry.attachment)?.transfer {
                assert!(transfer.region.range().end <= ARENA_BYTES);
                assert!(transfer.part.range().end <= transfer.region.length as usize);
                self.mapping.header.tickets.is_submitted(ticket);
            }
            self.send_read = entry.next;
        }
        Ok(())
    }

    fn deliver(&mut self, length: u32, edge_triggered: bool) -> Result<(), RingError> {
        let header = self.mapping.header;
        let read = header.receiving.read.load(Relaxed);
        self.receive_tail.check(read)?;
        header.receiving.read_bytes.at(read);
        let record = Record::message(Default::default(), 7, length);
        if let Some(placed) = self.mapping.receive_ring.place(self.receive_tail, read, &record) {
            assert!(placed.tail.position > self.receive_tail.position);
            assert_eq!(placed.tail.check(read), Ok(()));
            self.receive_tail = placed.tail;
            header.delivered.tail.publish(placed.tail, edge_triggered, |token| {
                assert_eq!(Token::decode(token.encode()).position, placed.tail.position);
            });
        }
        Ok(())
    }

    fn serve(&self, reliefs: u32) {
        let header = self.mapping.header;
        if let Ok(request) = header.mailbox.request() {
            let copy = Mailbox::default();
            copy.post(request);
            assert_eq!(copy.request(), Ok(request));
        }
        header.mailbox.answer(header.mailbox.asked(), Ok([1, 2]));
        assert!(header.mailbox.is_idle());
        header.options.peer();
        header.interest.settle(|_| reliefs);
        header.sending.gate.trim(|| {});
        header.signals.readable.advance();
        header.signals.doorbell.wake();
        header.signals.doorbell.sleep();
    }
}

/// Either any word, or a position near the edge of a lap, which is where the checks lie.
fn value(input: &mut Unstructured<'_>) -> Result<u64> {
    if input.arbitrary()? {
        return input.arbitrary();
    }
    let (laps, words): (u64, i16) = (input.int_in_range(0..=3)?, input.arbitrary()?);
    Ok((laps * RING_BYTES as u64).wrapping_add_signed(8 * i64::from(words)))
}

fn play(input: &mut Unstructured<'_>, words: &[AtomicU64], dirty: &mut Vec<usize>) -> Result<()> {
    let mapping = Mapping::new(Span::from_words(words));
    mapping.initialise();
    let start = Tail { position: (value(input)? % (1 << 40)) & !7, skip_from: 0 };
    let mut daemon = Daemon { mapping, send_read: start.position, receive_tail: start };
    while !input.is_empty() {
        let verdict = match input.int_in_range(0..=5)? {
            0 => {
                words[input.choose_index(HEADER_WORDS)?].store(value(input)?, Relaxed);
                Ok(())
            }
            1 => {
                let near = daemon.send_read * u64::from(input.arbitrary::<bool>()?) / 8;
                let offset = near as usize + usize::from(input.arbitrary::<u8>()?);
                dirty.push(SEND_RING_OFFSET / 8 + offset % RING_WORDS);
                words[dirty[dirty.len() - 1]].store(input.arbitrary()?, Relaxed);
                Ok(())
            }
            2 => {
                let position = daemon.send_read.wrapping_add(value(input)?);
                let skip_from = if input.arbitrary()? { daemon.send_read } else { value(input)? };
                mapping.header.sending.tail.publish(Tail { position, skip_from });
                daemon.drain()
            }
            3 => {
                let behind = daemon.receive_tail.position.wrapping_sub(value(input)?);
                mapping.header.receiving.read.store(behind, Relaxed);
                Ok(())
            }
            4 => daemon.deliver(input.int_in_range(0..=1 << 20)?, input.arbitrary()?),
            _ => {
                daemon.serve(input.arbitrary()?);
                Ok(())
            }
        };
        if verdict.is_err() {
            break;
        }
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(opening) = Opening::decode(bytes) {
        assert_eq!([&Opening::prefix(opening.role), opening.body].concat(), bytes);
        let _ = serde_json::from_slice::<rds_proto::admin::Request>(opening.body);
    }
    let words = &MEMORY[MEMORY.as_ptr().align_offset(64)..];
    let mut dirty: Vec<_> = (0..HEADER_WORDS).collect();
    let _ = play(&mut Unstructured::new(bytes), words, &mut dirty);
    // The next input must not depend on this one. The daemon never reads the receive ring.
    dirty.into_iter().for_each(|index| words[index].store(0, Relaxed));
});
