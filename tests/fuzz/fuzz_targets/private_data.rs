//! The private data of an RDMA CM request or reply.
#![no_main]

use rds_proto::wire::PrivateData;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for (ipv6, length) in [(false, 32), (true, 56)] {
        let decoded = PrivateData::decode(bytes, ipv6);
        assert_eq!(decoded.is_ok(), bytes.len() >= length);
        let Ok(request) = decoded else { continue };
        assert_eq!(PrivateData::decode(&request.encode(), ipv6), Ok(request));
        let same = request.source == request.destination;
        assert!(request.check_addresses(request.source, request.destination).is_ok());
        assert_eq!(request.check_addresses(request.destination, request.source).is_ok(), same);
        if let Ok(reply) = request.reply() {
            assert_eq!(reply.check_reply_version(), Ok(()));
            assert_eq!(reply.check_addresses(request.destination, request.source), Ok(()));
            assert_eq!((reply.tos, reply.encode().len()), (request.tos, length));
        }
    }
});
