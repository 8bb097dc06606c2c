//! Serves `AF_RDS` sockets from rdsd through `LD_PRELOAD`.
