//! The offer, READ, offer, WRITE cycle: a client has a server read its buffer, and then write the
//! bytes back into another. Both ends are here; the server's address is the only argument.

use std::net::SocketAddr;

use rds::{Access, Socket, Status, Transfer};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const BYTES: usize = 1 << 20;

fn main() -> Result {
    let address = std::env::args().nth(1).unwrap_or_else(|| "127.0.0.1".to_owned());
    let (server, client) = (Socket::bind((&*address, 0))?, Socket::bind((&*address, 0))?);
    let server_address = server.local_addr()?;
    let serving = std::thread::spawn(move || serve(&server));
    ask(&client, server_address)?;
    serving.join().map_err(|_| "the server panicked")?
}

fn ask(socket: &Socket, server: SocketAddr) -> Result {
    let mut region = socket.allocate_region(2 * BYTES)?;
    let bytes = region.get_mut().ok_or("a new region is in use")?;
    bytes[..BYTES].iter_mut().enumerate().for_each(|(index, byte)| *byte = (index % 251) as u8);

    for (range, access) in [(0..BYTES, Access::Read), (BYTES..2 * BYTES, Access::Write)] {
        let offer = region.offer_once(range, access)?;
        socket.send_offer(b"here", &offer, server)?;
        // The answer arrives only once the transfer is done.
        socket.recv(&mut [])?;
        offer.revoke()?;
    }

    let (sent, returned) = region.get_mut().ok_or("an offer is left")?.split_at(BYTES);
    if sent != returned {
        return Err("the bytes came back changed".into());
    }
    println!("{BYTES} bytes were read and written back");
    Ok(())
}

fn serve(socket: &Socket) -> Result {
    let region = socket.allocate_region(BYTES)?;
    for transfer in [Transfer::read, Transfer::write] {
        let request = socket.recv_vectored(&mut [])?;
        let offer = request.offer.ok_or("the message has no offer")?;
        socket.send_transfer(b"done", transfer(&region, .., offer), request.source)?;
        match socket.recv_completion()?.status {
            Status::Success => {}
            failure => return Err(failure.into()),
        }
    }
    Ok(())
}
