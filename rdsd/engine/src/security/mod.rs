//! Links between daemons that have cluster keys.
//!
//! `vetting` has a new link's peer prove a key, and `sealed` then encrypts all that the link carries.
//! TLS records are the payload of ordinary frames, so both work alike on every transport.

mod sealed;
mod vetting;

use rds_proto::wire::{Extension, Extensions, HEADER_BYTES, Header};
use rdsd_base::{Cipher, KeyFault, Outbox};
use rdsd_session::encode_header;

pub(crate) use self::vetting::{Vetted, Vetting};

fn header_of(extension: Extension, length: usize) -> Header {
    Header { length: length as u32, extensions: Extensions::of([extension]), ..Header::default() }
}

/// Adds a frame with the records that `cipher` has to send and those of `plaintext`, if any.
fn stage_records(
    (outbox, checksums): (&mut Outbox, bool),
    cipher: &mut dyn Cipher,
    plaintext: &[u8],
) -> Result<(), KeyFault> {
    outbox.stage(|out| {
        let start = out.len();
        out.extend([0; HEADER_BYTES]);
        let sealed = cipher.seal(plaintext, out);
        let (header, records) = out[start..].split_at_mut(HEADER_BYTES);
        match records.len() {
            0 => out.truncate(start),
            length => header
                .copy_from_slice(&encode_header(&header_of(Extension::Records, length), checksums)),
        }
        sealed
    })
}

/// Whether a frame is the queue pair's own business, and has been dealt with there.
fn is_grant(header: &Header) -> bool {
    header.is_ack_only() && matches!(header.extensions.first(), Some(Extension::Wide(_)))
}
