//! An echo server and three clients, as tasks on one thread.

use std::io;
use std::net::SocketAddr;

use rds::tokio::Socket;

async fn serve(socket: Socket) -> io::Result<()> {
    let mut buffer = vec![0; rds::MAX_MESSAGE_BYTES];
    loop {
        let (length, sender) = socket.recv_from(&mut buffer).await?;
        socket.send_to(&buffer[..length], sender).await?;
    }
}

async fn ask(server: SocketAddr, question: &str) -> io::Result<()> {
    let socket = Socket::bind("127.0.0.1:0").await?;
    socket.send_to(question.as_bytes(), server).await?;
    let mut buffer = [0; 64];
    let length = socket.recv(&mut buffer).await?;
    println!("{} heard {}", socket.local_addr()?, String::from_utf8_lossy(&buffer[..length]));
    Ok(())
}

fn main() -> io::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let server = Socket::bind("127.0.0.1:0").await?;
        let address = server.local_addr()?;
        tokio::spawn(serve(server));
        for client in ["one", "two", "three"].map(|word| tokio::spawn(ask(address, word))) {
            client.await??;
        }
        Ok(())
    })
}
