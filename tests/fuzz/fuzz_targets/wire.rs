//! What a peer controls: a series of SENDs, taken through reassembly, the session machine and
//! unpacking, while the local side sends, redials and lets time pass.
#![no_main]

use std::time::{Duration, Instant};

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use rds_proto::session::{Arrival, Content, Durable, Patience, Peer, Session};
use rds_proto::wire::*;
use rds_proto::{MAX_MESSAGE_BYTES, Transport};

struct End {
    session: Session,
    reassembler: Reassembler,
    widening: Widening,
    now: Instant,
    last_sent: u64,
    /// The last message delivered from an rdsd peer since it last restarted.
    last_delivered: Option<u64>,
}

impl End {
    fn redial(&mut self, transport: Transport) {
        (self.reassembler, self.widening) = Default::default();
        self.session.link_down();
        self.session.link_up(transport, self.now);
        self.session.map_header();
    }

    fn take(&mut self, mut send: &[u8], wide: bool) -> Result<(), Violation> {
        loop {
            self.take_fragment(&mut send, wide)?;
            if self.widening.handle_send() {
                self.widening.grant(u32::MAX.into());
            }
            if send.is_empty() {
                return Ok(());
            }
        }
    }

    fn take_fragment(&mut self, rest: &mut &[u8], wide: bool) -> Result<(), Violation> {
        let frame = match wide {
            true => self.reassembler.push_wide(rest),
            false => self.reassembler.push(std::mem::take(rest)),
        };
        let Some((header, payload)) = frame? else { return Ok(()) };
        self.widening.handle_frame(&header);
        assert!(self.widening.peers_grant().room_bytes(header.sequence) >= FRAME_BYTES);
        assert!(payload.len() == header.length as usize && payload.len() <= MAX_MESSAGE_BYTES);
        assert_eq!(Header::decode(&header.encode_with_checksum()), Ok(header));
        let extensions = Extensions::of(header.extensions.iter());
        assert!(extensions.iter().eq(header.extensions.iter()));

        let reaction = self.session.handle_header(&header, self.now)?;
        assert!(reaction.acknowledged.is_none_or(|ack| ack <= self.last_sent));
        if reaction.greeting.is_some_and(|greeting| greeting.abandon_through.is_some()) {
            self.last_delivered = None;
        }
        let messages = match reaction.content {
            Content::Nothing | Content::TransferAnswer(_) => 0,
            Content::TransferRequest(request) => {
                assert!(request.length as usize <= rds_proto::client::MAX_TRANSFER_BYTES);
                assert_eq!(payload.len(), if request.writes { request.length as usize } else { 0 });
                0
            }
            Content::Map => {
                assert_eq!(payload.len(), MAP_BYTES);
                0
            }
            Content::Message => 1,
            Content::Packed => {
                let packed = Unpacker(payload).collect::<Result<Vec<_>, _>>()?;
                let lengths = packed.iter().map(|one| PACKED_PREFIX_BYTES + one.payload.len());
                assert_eq!(lengths.sum::<usize>(), payload.len());
                packed.len() as u64
            }
        };
        for sequence in header.sequence..header.sequence + messages {
            if self.session.handle_message(sequence, &header) == Arrival::Fresh {
                self.session.delivered(sequence);
                if self.session.peer() != Some(Peer::Kernel) {
                    assert!(self.last_delivered.replace(sequence) < Some(sequence));
                }
                let fenced = self.session.handle_pong(header.destination_port);
                assert!(fenced.is_none_or(|fenced| fenced <= self.last_sent));
            }
        }
        Ok(())
    }

    fn send(&mut self) {
        self.last_sent = self.session.assign_sequence();
        let mut header = Header { sequence: self.last_sent, ..Header::default() };
        self.session.stamp(&mut header, self.last_sent, true, self.now);
    }

    fn wait(&mut self, time: Duration) {
        self.now += time;
        if self.session.poll_fence(self.now, |_| false).is_some() {
            self.send();
        }
        self.session.poll_ack(self.now, || None);
        if self.session.check_silence(self.now).is_ok() {
            // A deadline that has passed with nothing left to do would make the daemon spin.
            assert!(self.session.next_deadline(true).is_none_or(|deadline| deadline > self.now));
        }
    }
}

/// Mostly small, so that sequence numbers and acks meet those in use.
fn number(input: &mut Unstructured<'_>) -> Result<u64> {
    if input.ratio(1, 8)? { input.arbitrary() } else { input.int_in_range(0..=15) }
}

/// The fragments of a frame whose header is well formed but otherwise arbitrary.
fn frame(input: &mut Unstructured<'_>) -> Result<Vec<Vec<u8>>> {
    let mut payload: Vec<u8> = input.arbitrary()?;
    let lengths = [payload.len(), FRAGMENT_BYTES + payload.len(), MAP_BYTES, 0];
    payload.resize(*input.choose(&lengths)?, 0);
    let hello = Hello { features: input.arbitrary()?, incarnation: number(input)? };
    let header = Header {
        sequence: number(input)?,
        ack: number(input)?,
        length: payload.len() as u32,
        source_port: number(input)? as u16,
        destination_port: number(input)? as u16,
        flags: input.arbitrary()?,
        credits: 0,
        extensions: match input.arbitrary()? {
            Some(bytes) => Extensions(bytes),
            None => Extensions::of([Extension::Hello(hello)]),
        },
    }
    .encode();
    let starts = (0..payload.len().max(1)).step_by(FRAGMENT_BYTES);
    let bodies = starts.map(|start| &payload[start..payload.len().min(start + FRAGMENT_BYTES)]);
    Ok(bodies.map(|body| [&header, body].concat()).collect())
}

fn play(input: &mut Unstructured<'_>) -> Result<()> {
    let patience = Patience { greeting: Duration::from_secs(5), peer: Duration::from_secs(5) };
    let transport = *input.choose(&[Transport::Rdma, Transport::Tcp])?;
    let mut end = End {
        session: Session::new(Durable::new(1), 99, patience),
        reassembler: Reassembler::default(),
        widening: Widening::default(),
        now: Instant::now(),
        last_sent: 0,
        last_delivered: None,
    };
    end.redial(transport);
    while !input.is_empty() {
        let mut sends = Vec::new();
        match input.int_in_range(0..=7)? {
            0 => sends.push(input.arbitrary()?),
            1 => sends.extend(frame(input)?.into_iter().take(1)),
            2 if end.session.peer().is_some() => end.send(),
            3 => end.wait(Duration::from_millis(input.int_in_range(0..=6000)?)),
            4 => end.redial(transport),
            5 => sends.push([frame(input)?, frame(input)?].concat().concat()),
            _ => sends = frame(input)?,
        }
        let wide = input.arbitrary()?;
        if sends.iter().try_for_each(|send| end.take(send, wide)).is_err() {
            end.redial(transport);
        }
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = play(&mut Unstructured::new(bytes));
});
