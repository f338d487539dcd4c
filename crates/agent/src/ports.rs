//! TCP connections between the host and the guest's loopback address.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use sandfork_protocol::{Call, CallError, Channel, Failure, FailureKind, MAX_PAYLOAD, Reply};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

const LINGER: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Listeners(RefCell<BTreeMap<u16, Rc<TcpListener>>>);

impl Listeners {
    pub async fn listen(&self, call: Call, port: u16) -> Result<(), CallError> {
        let bind = || {
            let socket = TcpSocket::new_v4()?;
            socket.set_reuseaddr(true)?;
            socket.bind((Ipv4Addr::LOCALHOST, port).into())?;
            socket.listen(4096)
        };
        let bound = bind().map(|listener| drop(self.0.borrow_mut().insert(port, Rc::new(listener))));
        let bound = bound.map_err(|error| Failure::os(&format!("listen on port {port}"), error));
        let sent = call.sender.send_message(&bound).await;
        if bound.is_ok() {
            call.sender.gone().await;
            if let Some(listener) = self.0.borrow_mut().remove(&port) {
                // Frees the port now, whatever accepts still hold the descriptor.
                let _ = rustix::net::shutdown(&*listener, rustix::net::Shutdown::Both);
            }
        }
        sent
    }

    pub async fn accept(&self, port: u16) -> Reply<TcpStream> {
        let listener = self.0.borrow().get(&port).cloned();
        let listener = listener.ok_or_else(|| FailureKind::Conflict.because("the listener is closed"))?;
        Ok(listener.accept().await.map_err(|error| Failure::os("accept", error))?.0)
    }
}

pub async fn connect(port: u16) -> Reply<TcpStream> {
    let loopback: [SocketAddr; 2] = [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    TcpStream::connect(&loopback[..])
        .await
        .map_err(|error| Failure::os(&format!("connect to port {port}"), error))
}

/// Waits for `connection`, then copies both ways until both have ended or either side fails.
pub async fn relay(call: Call, connection: impl Future<Output = Reply<TcpStream>>) -> Result<(), CallError> {
    let Call { sender, mut receiver } = call;
    let mut stream = match tokio::select! { stream = connection => stream, gone = sender.gone() => return Err(gone) }
    {
        Ok(stream) => stream,
        Err(failure) => return sender.send_message(&Reply::<()>::Err(failure)).await,
    };
    sender.send_message(&Reply::Ok(())).await?;
    let _ = stream.set_nodelay(true);
    let (mut from_peer, mut to_peer) = stream.split();
    let inward = async {
        // A peer that stops reading may still have a reply on its way out.
        while let Some(data) = receiver.data().await?
            && to_peer.write_all(&data).await.is_ok()
        {}
        let _ = to_peer.shutdown().await;
        Ok(())
    };
    let outward = async {
        loop {
            let _ = from_peer.readable().await;
            let mut data = Vec::with_capacity(MAX_PAYLOAD);
            match from_peer.read_buf(&mut data).await.map_err(|_| CallError::Closed)? {
                0 => break sender.send_end().await,
                _ => sender.send_data(Channel::Main, data.into()).await?,
            }
        }
    };
    // What the host sent before it left is still delivered, but not to a peer that never reads.
    let outward = async {
        tokio::select! { biased; _ = sender.gone() => Ok(()), ended = outward => ended }
    };
    let abandoned = async {
        let gone = sender.gone().await;
        tokio::time::sleep(LINGER).await;
        gone
    };
    let both = async { tokio::try_join!(inward, outward).map(drop) };
    let ended = tokio::select! { ended = both => ended, gone = abandoned => Err(gone) };
    if ended.is_err() {
        // A reset, so that a stream that was cut never looks complete.
        let _ = stream.set_zero_linger();
    }
    ended
}
