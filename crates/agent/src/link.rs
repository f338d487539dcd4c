//! Takes each new link from the host, and drops the one before.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use anyhow::Result;
use sandfork_protocol::serial::{BELL_PORT, DATA_PORT, Marker};
use sandfork_protocol::{Hello, SERIAL_PARAMETER, Session, VSOCK_PORT};
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::task::spawn_local;
use tokio_vsock::{VMADDR_CID_ANY, VMADDR_CID_HOST, VsockAddr, VsockListener};

use crate::{Agent, calls, serial};

struct Links {
    agent: Rc<Agent>,
    session: RefCell<Session>,
}

pub async fn serve(agent: Rc<Agent>) -> Result<!> {
    let links = Links { agent, session: RefCell::new(Session::new(0)) };
    if std::env::var_os(SERIAL_PARAMETER).is_some() {
        links.over_serial().await
    } else {
        links.over_vsock().await
    }
}

/// Runs `link` until `next` announces its successor. A link that breaks first just waits for that.
async fn until<T>(next: impl Future<Output = T>, link: impl Future<Output = io::Result<!>>) -> T {
    tokio::pin!(next);
    tokio::select! { biased; next = &mut next => next, _ = link => next.await }
}

impl Links {
    async fn over_serial(&self) -> Result<!> {
        let (bell_reader, mut bell_writer) = serial::open(BELL_PORT).await?;
        let (data_reader, mut data_writer) = serial::open(DATA_PORT).await?;
        let (mut bell_reader, mut data_reader) = (BufReader::new(bell_reader), BufReader::new(data_reader));
        let mut marker = Marker::read(&mut bell_reader).await?;
        loop {
            let link = async {
                marker.write(&mut bell_writer).await?;
                marker.skip_past(&mut data_reader).await?;
                marker.write(&mut data_writer).await?;
                self.serve(&mut data_reader, &mut data_writer).await
            };
            marker = until(Marker::read(&mut bell_reader), link).await?;
        }
    }

    async fn over_vsock(&self) -> Result<!> {
        let listener = VsockListener::bind(VsockAddr::new(VMADDR_CID_ANY, VSOCK_PORT))?;
        let from_host = async || loop {
            // A failed accept concerns that connection alone, and the host tries again.
            if let Ok((stream, peer)) = listener.accept().await
                && peer.cid() == VMADDR_CID_HOST
            {
                return stream;
            }
        };
        let mut stream = from_host().await;
        loop {
            let link = async move {
                let (reader, writer) = stream.split();
                self.serve(BufReader::new(reader), writer).await
            };
            stream = until(from_host(), link).await;
        }
    }

    async fn serve(
        &self,
        mut reader: impl AsyncRead + Unpin,
        writer: impl AsyncWrite + Unpin,
    ) -> io::Result<!> {
        let hello = Hello::read(&mut reader).await?;
        if self.session.borrow().id() != hello.session {
            self.session.replace(Session::new(hello.session)).end();
        }
        let session = self.session.borrow().clone();
        let accept = |call| {
            let agent = self.agent.clone();
            spawn_local(async move {
                let _running = agent.calls.begin();
                calls::answer(agent.clone(), call).await
            });
        };
        session.serve_guest(hello, reader, writer, accept).await
    }
}
