//! The private data of an RDMA CM request or reply, a call for a path, and a list of paths.
#![no_main]

use rds_proto::wire::{MAX_PATH_ADDRESSES, PathAddress, PathCall, PrivateData};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(call) = PathCall::decode(bytes) {
        assert_eq!(PathCall::decode(&call.encode()), Ok(call));
    }
    if let Ok(list) = PathAddress::decode_list(bytes) {
        assert!(list.len() <= MAX_PATH_ADDRESSES);
        assert_eq!(PathAddress::decode_list(&PathAddress::encode_list(&list)), Ok(list));
    }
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
