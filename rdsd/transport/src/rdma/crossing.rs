//! What to do with a peer's request while a link to it is already being made.
//!
//! A kernel that is connecting refuses our request and carries on, so its request must be
//! accepted. If two rdsd ends both did only that, each would drop the dial that the other had just
//! accepted. Nothing tells the two kinds of peer apart yet, so the lower address lets the answer
//! to its own request decide.

/// How far our own attempt has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// The peer knows nothing of it.
    Resolving,
    /// Our request is on its way.
    Requested,
    /// We accepted an earlier request, which the peer must have given up.
    Accepted,
}

/// What becomes of the peer's request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Drop our attempt and accept.
    Yield,
    /// Leave it unanswered: refuse it if our request succeeds, and accept it otherwise.
    Hold,
}

/// Decides which of two crossed requests goes on. `we_are_lower` compares the two ends' addresses.
pub fn settle(ours: Progress, we_are_lower: bool) -> Verdict {
    if ours == Progress::Requested && we_are_lower { Verdict::Hold } else { Verdict::Yield }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_one_of_two_daemons_yields() {
        let verdicts = [true, false].map(|lower| settle(Progress::Requested, lower));
        assert_eq!(verdicts, [Verdict::Hold, Verdict::Yield]);
    }

    #[test]
    fn a_request_is_held_only_while_an_answer_to_ours_is_due() {
        for ours in [Progress::Resolving, Progress::Accepted] {
            assert_eq!([true, false].map(|lower| settle(ours, lower)), [Verdict::Yield; 2]);
        }
    }
}
