use rustls::crypto::ring::cipher_suite;
use rustls::{CipherSuiteCommon, SupportedCipherSuite, Tls13CipherSuite};

use super::*;

type Pair = [Box<dyn Cipher>; 2];

/// Carries `plaintext`, and whatever else end number `from` has to send, to the other end.
fn carry(ends: &mut Pair, from: usize, plaintext: &[u8]) -> Result<(usize, Vec<u8>), KeyFault> {
    let (mut records, mut opened) = (Vec::new(), Vec::new());
    ends[from].seal(plaintext, &mut records)?;
    ends[1 - from].open(&records, &mut |bytes| opened.extend(bytes))?;
    Ok((records.len(), opened))
}

fn shake_hands(client: &Ends, server: &Ends, prologues: [&[u8]; 2]) -> Result<Pair, KeyFault> {
    let mut ends =
        [client.start(Dialler::We, prologues[0])?, server.start(Dialler::Peer, prologues[1])?];
    for from in [0, 1, 0] {
        assert!(!ends[1].is_proved());
        carry(&mut ends, from, &[])?;
    }
    assert!(ends.iter().all(|end| end.is_proved()));
    Ok(ends)
}

fn ends(seed: u8) -> Ends {
    Ends::new(&[seed; 32], provider())
}

#[test]
fn only_the_same_key_and_the_same_prologue_pass() {
    let mut pair = shake_hands(&ends(1), &ends(1), [b"said"; 2]).unwrap();
    assert_eq!(carry(&mut pair, 1, b"hello"), Ok((5 + 22, b"hello".into())));
    assert!(shake_hands(&ends(1), &ends(1), [b"said", b"sand"]).is_err());
    assert!(shake_hands(&ends(1), &ends(2), [b"said"; 2]).is_err());
}

/// Any client is shown the public key, so showing it back must prove nothing.
#[test]
fn a_stranger_that_accepts_the_member_and_shows_its_public_key_is_refused() {
    let (member, provider) = (ends(1), provider());
    let private_key = PrivatePkcs8KeyDer::from([PKCS8_PREFIX, &[2; 32]].concat());
    let signer = provider.key_provider.load_private_key(private_key.into()).unwrap();
    for shown in [&member.public_key, &ends(2).public_key] {
        let own = Arc::new(CertifiedKey::new(vec![shown.clone()], signer.clone()));
        let mut stranger = ends(1);
        stranger.client.client_auth_cert_resolver =
            Arc::new(AlwaysResolvesClientRawPublicKeys::new(own.clone()));
        stranger.server.cert_resolver = Arc::new(AlwaysResolvesServerRawPublicKeys::new(own));
        assert!(shake_hands(&stranger, &member, [b""; 2]).is_err());
        assert!(shake_hands(&member, &stranger, [b""; 2]).is_err());
    }
}

/// AES-GCM allows 16 million records for each traffic key, which a busy link sends in minutes.
#[test]
fn a_link_outlives_its_traffic_keys() {
    let real = cipher_suite::TLS13_AES_128_GCM_SHA256.tls13().unwrap();
    let common = CipherSuiteCommon { confidentiality_limit: 10, ..real.common };
    let short_lived = Box::leak(Box::new(Tls13CipherSuite { common, ..*real }));
    let cipher_suites = vec![SupportedCipherSuite::Tls13(short_lived)];
    let key = Ends::new(&[1; 32], CryptoProvider { cipher_suites, ..provider() });
    let (mut pair, mut updates) = (shake_hands(&key, &key, [b""; 2]).unwrap(), 0);
    // The other end is silent for long, as the receiver of a stream nearly is.
    for (number, from) in (0..1000_u32).map(|number| (number, usize::from(number % 100 == 99))) {
        let (bytes, opened) = carry(&mut pair, from, &number.to_be_bytes()).unwrap();
        assert_eq!(opened, number.to_be_bytes());
        updates += usize::from(bytes > 4 + 22);
    }
    assert!(updates >= 90, "{updates}");
}
