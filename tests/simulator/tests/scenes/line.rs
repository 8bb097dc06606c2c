//! A queue pair as fast as a real one. `--nocapture` prints what each case has lost.

use rds_simulator::{Direction, Line, MILLISECOND, SECOND};

const LENGTHS: [usize; 3] = [4 << 10, 64 << 10, 1 << 20];

fn on_every_line(test: fn(&mut Line, &str)) {
    for (seed, gigabits) in
        crate::seeds(1).flat_map(|seed| [100, 200, 400].map(|rate| (seed, rate)))
    {
        for (direction, lends) in [
            (Direction::BetweenDaemons, true),
            (Direction::BetweenDaemons, false),
            (Direction::ToKernel, true),
            (Direction::FromKernel, true),
        ] {
            let name = format!("seed {seed}, {gigabits} Gb/s, {direction:?}, lending: {lends}");
            test(&mut Line::new(seed, gigabits, direction, lends), &name);
        }
    }
}

#[test]
fn a_steady_stream_fills_the_line() {
    on_every_line(|line, name| {
        for length in LENGTHS {
            let loss = line.stream(length, MILLISECOND, MILLISECOND);
            println!("{name}, a stream of {length} bytes: {loss:.3?}");
            assert!(loss.share < 0.05, "too much is lost");
        }
    });
}

#[test]
fn a_burst_after_a_pause_loses_little() {
    on_every_line(|line, name| {
        for length in LENGTHS {
            line.pause(600 * SECOND);
            // The rest of an idle link's memory is the rings of its queue pair.
            assert!(line.frame_bytes() <= 25 << 10, "{} bytes of frames", line.frame_bytes());
            let loss = line.burst((32 << 20) / length, length);
            println!("{name}, a burst of {length} bytes: {loss:.3?}");
            assert!(loss.micros <= 100.0, "too much is lost");
        }
    });
}
