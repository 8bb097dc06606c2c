use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::atomic::AtomicU64;

use rds_proto::wire::{Extension, Extensions, Header, flag};

use super::*;

/// What has arrived on a stream.
#[derive(Default)]
struct Arrived {
    bytes: VecDeque<u8>,
    /// The most that one read gives, as if urgent data lay there.
    read_limit: Option<usize>,
}

impl ByteStream for Arrived {
    fn queued_bytes(&mut self) -> Result<usize, LinkError> {
        Ok(self.bytes.len())
    }

    fn read(&mut self, places: &[Span<'_>], spare: &mut [u8]) -> Result<usize, LinkError> {
        let room_bytes = spare.len() + places.iter().map(|place| place.len()).sum::<usize>();
        let count = room_bytes.min(self.bytes.len()).min(self.read_limit.unwrap_or(usize::MAX));
        let bytes: Vec<u8> = self.bytes.drain(..count).collect();
        let mut rest = &bytes[..];
        for place in places {
            let part = rest.split_off(..place.len().min(rest.len())).unwrap();
            place.slice(0, part.len()).copy_from(part);
        }
        spare[..rest.len()].copy_from_slice(rest);
        Ok(count)
    }
}

/// A message's number, whether it asks for an ack, and its payload.
type Message = (u64, bool, Vec<u8>);

#[derive(Default)]
struct Sink {
    messages: Vec<Message>,
    /// How many messages it has room for in each call of `place`.
    room: usize,
    placed: usize,
}

impl FrameSink for Sink {
    fn frame(&mut self, header: &Header, payload: &[u8]) -> Result<ControlFlow<()>, Violation> {
        assert!(header.length as usize == payload.len() && header.extensions.is_empty());
        self.messages.push((header.sequence, header.has(flag::ACK_REQUIRED), payload.to_vec()));
        Ok(ControlFlow::Continue(()))
    }

    fn place(
        &mut self,
        header: &Header,
        lengths: &[u32],
        read: &mut dyn FnMut(&mut [Span<'_>]) -> bool,
    ) -> Result<usize, Violation> {
        let (is_all, lengths) =
            (lengths.len() <= self.room, &lengths[..lengths.len().min(self.room)]);
        let words = |length: &u32| (0..length.div_ceil(8)).map(|_| AtomicU64::new(0)).collect();
        let rooms: Vec<Vec<_>> = lengths.iter().map(words).collect();
        let span =
            |(room, &length)| Span::from_words(Vec::as_slice(room)).slice(0, length as usize);
        let places: Vec<Span<'_>> = rooms.iter().zip(lengths).map(span).collect();
        if places.is_empty() || !read(&mut places.clone()) {
            return Ok(0);
        }
        for (index, place) in places.iter().enumerate() {
            let (mut payload, is_last) = (Vec::new(), is_all && index + 1 == places.len());
            place.view().append_to(&mut payload);
            let asks = is_last && header.has(flag::ACK_REQUIRED);
            self.messages.push((header.sequence + index as u64, asks, payload));
        }
        self.placed += places.len();
        Ok(places.len())
    }
}

fn train(sequence: u64, count: u16, lengths: &[u32], payloads: &[u8]) -> Vec<u8> {
    let table: Vec<u8> = lengths.iter().flat_map(|length| length.to_be_bytes()).collect();
    let extensions = Extensions::of((count != u16::MAX).then_some(Extension::Train { count }));
    let (length, flags) = ((table.len() + payloads.len()) as u32, flag::ACK_REQUIRED);
    let header = Header { sequence, length, flags, extensions, ..Header::default() };
    [&header.encode()[..], &table, payloads].concat()
}

fn frame(sequence: u64, payload: &[u8]) -> Vec<u8> {
    train(sequence, u16::MAX, &[], payload)
}

fn read_all(
    reader: &mut StreamReader,
    arrived: &mut Arrived,
    sink: &mut Sink,
) -> Result<(), LinkError> {
    while reader.receive(arrived, sink)? {}
    Ok(())
}

#[test]
fn messages_are_the_same_however_they_arrive_and_wherever_they_are_read() {
    let mut placed = 0;
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut sent, mut stream) = (Vec::<Message>::new(), Vec::new());
        for _ in 0..12 {
            let (first, count) = (sent.len() as u64, random.u16(1..8));
            let length = |_| [0, 100, 5000, 70_000][random.usize(..4)] + random.u32(..2) * 3;
            let lengths: Vec<u32> = (0..count).map(length).collect();
            for (index, &length) in lengths.iter().enumerate() {
                let mut payload = vec![0; length as usize];
                random.fill(&mut payload);
                sent.push((sent.len() as u64, index + 1 == lengths.len(), payload));
            }
            let payloads: Vec<u8> =
                sent[first as usize..].iter().flat_map(|it| it.2.clone()).collect();
            stream.extend(match count {
                1 => frame(first, &payloads),
                _ => train(first, count, &lengths, &payloads),
            });
        }
        let (mut reader, mut arrived, mut sink): (StreamReader, Arrived, Sink) = Default::default();
        let (mut rest, most_bytes) = (&stream[..], [3000, 100_000, 1 << 20][seed as usize % 3]);
        while !rest.is_empty() {
            arrived
                .bytes
                .extend(rest.split_off(..random.usize(1..most_bytes).min(rest.len())).unwrap());
            sink.room = random.usize(..5);
            (0..random.u8(..4)).for_each(|_| _ = reader.receive(&mut arrived, &mut sink).unwrap());
            if random.u8(..30) == 0 {
                reader.shrink();
            }
        }
        read_all(&mut reader, &mut arrived, &mut sink).unwrap();
        assert!(sink.messages.len() == sent.len(), "seed {seed}");
        for (got, wanted) in sink.messages.iter().zip(&sent) {
            // An ack that comes early does no harm.
            assert!((got.0, &got.2) == (wanted.0, &wanted.2) && got.1 >= wanted.1, "seed {seed}");
        }
        placed += sink.placed;
    }
    assert!(placed > 100, "only {placed} were read into place");
}

fn violation_in(stream: &[u8], read_limit: Option<usize>) -> Option<Violation> {
    let mut arrived = Arrived { bytes: stream.iter().copied().collect(), read_limit };
    let mut sink = Sink { room: 64, ..Sink::default() };
    let error = read_all(&mut StreamReader::default(), &mut arrived, &mut sink).err()?;
    assert_eq!(sink.messages, []);
    if let LinkError::Violation(violation) = error { Some(violation) } else { panic!("{error}") }
}

#[test]
fn a_train_that_does_not_add_up_is_refused() {
    assert_eq!(violation_in(&train(1, 2, &[1, 2], b"abc"), None), None);
    for stream in [
        train(1, 0, &[], b"abc"),
        train(1, 2, &[1, 1], b"abc"),
        train(1, 2, &[2, 2], b"abc"),
        train(1, 2, &[u32::MAX, 4], b"abc"),
        train(1, 3, &[1, 2], b"abc"),
        train(1, 65, &[0; 65], b""),
    ] {
        assert_eq!(violation_in(&stream, None), Some(Violation::Train));
    }
}

#[test]
fn a_read_that_gives_less_than_was_queued_delivers_nothing() {
    assert_eq!(violation_in(&frame(1, &[7; 70_000]), Some(30_000)), Some(Violation::UrgentData));
}
