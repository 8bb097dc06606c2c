//! Sends one message from one socket to another.

fn main() -> std::io::Result<()> {
    let server = rds::Socket::bind("127.0.0.1:4000")?;
    let client = rds::Socket::bind("127.0.0.1:0")?;
    client.send_to(b"hello", "127.0.0.1:4000")?;

    let mut buffer = [0; 64];
    let (length, sender) = server.recv_from(&mut buffer)?;
    println!("{sender} says {}", String::from_utf8_lossy(&buffer[..length]));
    Ok(())
}
