//! Lets an early error reach a client that is still sending.
//!
//! Closing a socket with unread bytes resets it, and a client that writes its whole request before reading
//! would see a broken pipe instead of the error. So a body that its handler dropped is read on for a while.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::http::{Request, header};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};

const PATIENCE: Duration = Duration::from_secs(10);

pub struct DrainOnDrop {
    /// `None` once it has ended.
    body: Option<Incoming>,
    /// False while the client waits for `100 Continue`, which reading would send.
    sending: bool,
}

pub fn drain_on_drop(request: Request<Incoming>) -> Request<DrainOnDrop> {
    let sending = !request.headers().contains_key(header::EXPECT);
    request.map(|body| DrainOnDrop { body: Some(body), sending })
}

impl Body for DrainOnDrop {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        self.sending = true;
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(body).poll_frame(cx));
        if !matches!(frame, Some(Ok(_))) {
            self.body = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or_else(|| SizeHint::with_exact(0), Body::size_hint)
    }
}

impl Drop for DrainOnDrop {
    fn drop(&mut self) {
        if let Some(mut body) = self.body.take().filter(|body| self.sending && !body.is_end_stream()) {
            tokio::spawn(tokio::time::timeout(PATIENCE, async move {
                while let Some(Ok(_)) = body.frame().await {}
            }));
        }
    }
}
