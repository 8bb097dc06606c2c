//! The yardstick's workload and output line on iceoryx2: a lossless publish-subscribe service each way.
//!
//! A message is copied in and out, as `send` and `recv` do. `WINDOW` is the receiver's queue, and
//! `ROOT` a directory that the two ends share.

use iceoryx2::port::{
    BackpressureAction, BackpressureInfo, publisher::Publisher, subscriber::Subscriber,
};
use iceoryx2::prelude::*;
use std::hint::{black_box, spin_loop};
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

const LARGEST: usize = 65536;
const MOST_SAMPLES: usize = 1 << 22;
const ECHO: u32 = 0;
const STREAM: u32 = 1;
const QUIT: u32 = 2;

fn setting(name: &str, otherwise: u64) -> u64 {
    std::env::var(name).map_or(otherwise, |text| text.parse().expect(name))
}

fn idle(turns: u64, spins: u64) {
    if turns < spins { spin_loop() } else { std::thread::yield_now() }
}

struct Link {
    publisher: Publisher<ipc::Service, [u8], ()>,
    subscriber: Subscriber<ipc::Service, [u8], ()>,
    buffer: Vec<MaybeUninit<u8>>,
    incoming: Vec<u8>,
    spins: u64,
    sent: u64,
}

fn stamp(bytes: &mut [MaybeUninit<u8>], operation: u32, sequence: u64) {
    let length = bytes.len();
    bytes[..4].write_copy_of_slice(&(length as u32).to_ne_bytes());
    bytes[4..8].write_copy_of_slice(&operation.to_ne_bytes());
    bytes[8..16].write_copy_of_slice(&sequence.to_ne_bytes());
    bytes[length - 1].write(sequence as u8);
}

fn check(bytes: &[u8]) -> (u32, u64) {
    let sequence = u64::from_ne_bytes(bytes[8..16].try_into().unwrap());
    assert_eq!(
        u32::from_ne_bytes(bytes[..4].try_into().unwrap()) as usize,
        bytes.len(),
        "wrong length"
    );
    assert_eq!(bytes[bytes.len() - 1], sequence as u8, "wrong payload");
    (u32::from_ne_bytes(bytes[4..8].try_into().unwrap()), sequence)
}

impl Link {
    fn transmit(&mut self, operation: u32, sequence: u64, length: usize) {
        let mut sample = self.publisher.loan_slice_uninit(length).expect("loan");
        stamp(&mut self.buffer[..length], operation, sequence);
        sample.payload_mut().copy_from_slice(black_box(&self.buffer[..length]));
        // SAFETY: shared memory starts zeroed, so every byte has a value.
        assert_eq!(unsafe { sample.assume_init() }.send().expect("send"), 1, "not delivered");
    }

    fn receive(&mut self) -> (u32, u64) {
        for turns in 0.. {
            match self.subscriber.receive().expect("receive") {
                None => idle(turns, self.spins),
                Some(sample) => {
                    let copy = &mut self.incoming[..sample.payload().len()];
                    copy.copy_from_slice(sample.payload());
                    return check(black_box(copy));
                }
            }
        }
        unreachable!()
    }

    fn post(&mut self, operation: u32, length: usize) {
        self.transmit(operation, self.sent, length);
        assert!(operation == STREAM || self.receive().1 == self.sent, "wrong echo");
        self.sent += 1;
    }

    fn run(&mut self, row: Duration) {
        (0..20).for_each(|_| self.post(ECHO, 64));
        let mut samples = Vec::with_capacity(MOST_SAMPLES);
        let start = Instant::now();
        let mut last = start;
        while last - start < row && samples.len() < MOST_SAMPLES {
            self.post(ECHO, 64);
            let now = Instant::now();
            samples.push((now - last).as_secs_f32() * 1e6);
            last = now;
        }
        samples.sort_by(f32::total_cmp);
        let n = samples.len();
        print!("rtt_p50_us={:.2} rtt_p99_us={:.2}", samples[n / 2], samples[n * 99 / 100]);
        for (size, burst) in [(64, 64), (4096, 64), (LARGEST, 4)] {
            let (first, start) = (self.sent, Instant::now());
            while start.elapsed() < row {
                (0..burst).for_each(|_| self.post(STREAM, size));
            }
            self.post(ECHO, 64);
            print!(
                " per_s_{size}={:.0}",
                (self.sent - first - 1) as f64 / start.elapsed().as_secs_f64()
            );
        }
        println!();
        self.post(QUIT, 64);
    }

    fn serve(&mut self) {
        for expected in 0.. {
            let (operation, sequence) = self.receive();
            assert_eq!(sequence, expected, "lost, repeated or reordered message");
            if operation != STREAM {
                self.transmit(operation, sequence, 64);
            }
            if operation == QUIT {
                return std::thread::sleep(Duration::from_millis(200));
            }
        }
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let serving =
        arguments.get(1).ok_or("usage: PROGRAM serve|run LOCAL_IP PEER_IP [SECONDS]")? == "serve";
    set_log_level(LogLevel::Error);
    let mut config = Config::default();
    config.global.set_root_path(&Path::new(std::env::var("ROOT")?.as_bytes())?);
    let node = NodeBuilder::new()
        .config(&config)
        .signal_handling_mode(SignalHandlingMode::Disabled)
        .create::<ipc::Service>()?;
    let service = |name: &str| {
        node.service_builder(&name.try_into().unwrap())
            .publish_subscribe::<[u8]>()
            .max_publishers(1)
            .max_subscribers(1)
            .history_size(0)
            .subscriber_max_buffer_size(setting("WINDOW", 64) as usize)
            .enable_safe_overflow(false)
            .open_or_create()
    };
    let (up, down) = (service("to-server")?, service("to-client")?);
    let (inward, outward) = if serving { (up, down) } else { (down, up) };
    let spins = setting("SPINS", 0);
    let publisher = outward
        .publisher_builder()
        .initial_max_slice_len(LARGEST)
        .backpressure_strategy(BackpressureStrategy::RetryUntilDelivered)
        // The built-in wait ends in sleeps, which would starve the stream.
        .set_backpressure_handler(move |wait: &BackpressureInfo| {
            idle(wait.retries, spins);
            BackpressureAction::Retry
        })
        .create()?;
    let subscriber = inward.subscriber_builder().create()?;
    while outward.dynamic_config().number_of_subscribers() == 0 {
        std::thread::sleep(Duration::from_millis(1));
    }
    let (buffer, incoming) = (vec![MaybeUninit::new(1); LARGEST], vec![0; LARGEST]);
    let mut link = Link { publisher, subscriber, buffer, incoming, spins, sent: 0 };
    if serving {
        link.serve();
    } else {
        link.run(Duration::from_secs_f64(arguments.get(4).map_or(Ok(1.0), |text| text.parse())?));
    }
    Ok(())
}
