//! The names of a path's states, which tables and metrics share with the JSON.

use rds_proto::admin::PathState;

/// Every state.
pub const STATES: [PathState; 4] =
    [PathState::Active, PathState::Standby, PathState::Connecting, PathState::Down];

/// The word for a state.
pub fn state_name(state: PathState) -> &'static str {
    match state {
        PathState::Active => "active",
        PathState::Standby => "standby",
        PathState::Connecting => "connecting",
        PathState::Down => "down",
    }
}
