//! Reliable Datagram Sockets through rdsd.
