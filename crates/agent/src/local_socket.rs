//! Connections from the host to a Unix socket, which unlike a port can be closed to the guest's other users.

use sandfork_protocol::{ByteStream, Call, CallError, Failure, Reply};
use tokio::net::UnixStream;

pub async fn relay(call: Call, path: &str) -> Result<(), CallError> {
    let sender = call.sender.clone();
    let mut socket = match UnixStream::connect(path).await {
        Ok(socket) => socket,
        Err(error) => return sender.send_message(&Reply::<()>::Err(Failure::os(path, error))).await,
    };
    sender.send_message(&Reply::Ok(())).await?;
    let mut host = ByteStream::from(call);
    tokio::select! {
        _ = tokio::io::copy_bidirectional(&mut host, &mut socket) => Ok(()),
        gone = sender.gone() => Err(gone),
    }
}
