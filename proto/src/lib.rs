//! RDS wire format, session logic and the layouts that rdsd shares with its clients.
