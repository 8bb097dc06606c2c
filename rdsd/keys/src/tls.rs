//! Sets rustls up so that a peer passes only with our own key, and drives a connection.

use std::fmt::Display;
use std::io::{BufRead, Write};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use rdsd_base::{Cipher, Dialler, KeyFault};
use ring::digest::{SHA256, digest};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key,
};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    CertificateError, CipherSuite, ClientConfig, ClientConnection, Connection,
    DigitallySignedStruct, DistinguishedName, Error, PeerIncompatible, ServerConfig,
    ServerConnection, SignatureScheme,
};

use crate::Seed;

/// With the seed behind it, this is an Ed25519 key in PKCS #8 (RFC 8410).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
const PROTOCOL_PREFIX: &[u8] = b"rdsd/1 ";

/// Its key exchange does not resist a quantum computer, which the manual says.
#[allow(deprecated, reason = "the other provider builds a large C library, for that alone")]
pub fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Accepts one public key, and a signature by it.
#[derive(Debug)]
struct SameKey {
    public_key: CertificateDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl SameKey {
    fn check(&self, shown: &CertificateDer<'_>) -> Result<(), Error> {
        if *shown == self.public_key { Ok(()) } else { Err(CertificateError::UnknownIssuer.into()) }
    }
}

/// What the verifiers of the two ends have in common.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOfferedOrEnabled.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let public_key = self.public_key.as_ref().into();
            verify_tls13_signature_with_raw_key(message, &public_key, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for SameKey {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(shown).map(|()| ServerCertVerified::assertion())
    }

    signature_checks!();
}

impl ClientCertVerifier for SameKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        shown: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(shown).map(|()| ClientCertVerified::assertion())
    }

    signature_checks!();
}

/// The settings of both ends for one key. The dialler is the client.
pub struct Ends {
    pub public_key: CertificateDer<'static>,
    client: ClientConfig,
    server: ServerConfig,
}

impl Ends {
    pub fn new(seed: &Seed, provider: CryptoProvider) -> Self {
        Self::try_new(seed, provider).expect("ring has TLS 1.3, and every seed is a key")
    }

    fn try_new(seed: &Seed, mut provider: CryptoProvider) -> Result<Self, Error> {
        // It is the fastest where the CPU has AES, and no weaker than the key exchange.
        provider
            .cipher_suites
            .sort_by_key(|it| it.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
        let private_key = PrivatePkcs8KeyDer::from([PKCS8_PREFIX, seed].concat());
        let signer = provider.key_provider.load_private_key(private_key.into())?;
        let public_key = signer.public_key().ok_or(Error::FailedToGetRandomBytes)?.to_vec();
        let public_key = CertificateDer::from(public_key);
        let own = Arc::new(CertifiedKey::new(vec![public_key.clone()], signer));
        let algorithms = provider.signature_verification_algorithms;
        let verifier = Arc::new(SameKey { public_key: public_key.clone(), algorithms });

        let provider = Arc::new(provider);
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(verifier.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
                own.clone(),
            )));
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(own)));
        // Every link proves the key afresh, so that nothing outlives a key that is retired.
        client.resumption = Resumption::disabled();
        (server.session_storage, server.send_tls13_tickets) =
            (Arc::new(NoServerSessionStorage {}), 0);
        Ok(Self { public_key, client, server })
    }

    /// The prologue's hash is the name of the application protocol. Both ends must have the same, and
    /// the handshake's signatures cover it.
    pub fn start(&self, dialler: Dialler, prologue: &[u8]) -> Result<Box<dyn Cipher>, KeyFault> {
        let protocols = vec![[PROTOCOL_PREFIX, digest(&SHA256, prologue).as_ref()].concat()];
        let connection = match dialler {
            Dialler::We => {
                let mut config = self.client.clone();
                config.alpn_protocols = protocols;
                // An address is never sent as a server's name.
                let nobody = IpAddr::from(Ipv4Addr::UNSPECIFIED).into();
                ClientConnection::new(Arc::new(config), nobody).map(Connection::from)
            }
            Dialler::Peer => {
                let mut config = self.server.clone();
                config.alpn_protocols = protocols;
                ServerConnection::new(Arc::new(config)).map(Connection::from)
            }
        };
        Ok(Box::new(Tls(connection.map_err(fault)?)))
    }
}

fn fault(error: impl Display) -> KeyFault {
    KeyFault::Tls(error.to_string())
}

struct Tls(Connection);

impl Cipher for Tls {
    fn is_proved(&self) -> bool {
        !self.0.is_handshaking() && self.0.alpn_protocol().is_some()
    }

    fn open(&mut self, mut records: &[u8], take: &mut dyn FnMut(&[u8])) -> Result<(), KeyFault> {
        while !records.is_empty() {
            if self.0.read_tls(&mut records).map_err(fault)? == 0 {
                return Err(fault("the peer has ended it"));
            }
            let mut left_bytes =
                self.0.process_new_packets().map_err(fault)?.plaintext_bytes_to_read();
            let mut reader = self.0.reader();
            while left_bytes > 0 {
                let plaintext = reader.fill_buf().map_err(fault)?;
                let bytes = plaintext.len();
                take(plaintext);
                reader.consume(bytes);
                left_bytes -= bytes;
            }
        }
        Ok(())
    }

    fn seal(&mut self, plaintext: &[u8], records: &mut Vec<u8>) -> Result<(), KeyFault> {
        self.0.writer().write_all(plaintext).map_err(fault)?;
        while self.0.wants_write() {
            self.0.write_tls(records).map_err(fault)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
