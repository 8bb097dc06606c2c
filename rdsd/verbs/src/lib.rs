//! Owning, safe wrappers for the verbs and RDMA CM objects that rdsd uses.
