//! Streams of the Connect protocol, in JSON. A frame is a flag byte, a big-endian length and a message; the
//! last one has the flag [`END`] and holds `{}` or an error. A unary call is plain JSON and needs none of this.

use std::time::Duration;

use axum::body::{Body, BodyDataStream};
use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, HeaderValue, header};
use axum::response::{IntoResponse, Response};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_util::{Stream, StreamExt, stream};
use sandfork_api::{Code, Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};

use super::dialect::rpc_error;
use crate::reply::{Failure, Reply};
use crate::request::parse;

const CONTENT_TYPE: &str = "application/connect+json";
const HEADER_BYTES: usize = 5;
const MESSAGE: u8 = 0;
const END: u8 = 2;
const MAX_MESSAGE_BYTES: usize = 16 << 20;
const DEFAULT_KEEPALIVE_SECS: u64 = 50;

pub fn is_stream(content_type: &HeaderValue) -> bool {
    content_type.as_bytes().starts_with(b"application/connect+")
}

fn frame(flag: u8, message: &Value) -> Bytes {
    let mut frame = vec![flag, 0, 0, 0, 0];
    serde_json::to_writer(&mut frame, message).expect("a value can be written to memory");
    let length = u32::try_from(frame.len() - HEADER_BYTES).expect("a guest's message is bounded");
    (&mut frame[1..]).put_u32(length);
    frame.into()
}

fn end(error: Option<&Error>) -> Bytes {
    frame(END, &error.map_or_else(|| json!({}), |error| json!({ "error": rpc_error(error) })))
}

fn respond(body: impl Into<Body>) -> Response {
    ([(header::CONTENT_TYPE, CONTENT_TYPE)], body.into()).into_response()
}

pub fn refusal(error: &Error) -> Response {
    respond(end(Some(error)))
}

/// The reply to a call in which only the client streams.
pub fn empty_reply() -> Reply {
    Ok(respond([frame(MESSAGE, &json!({})), end(None)].concat()))
}

/// Takes the first message off `buffer`, if all of it is there.
fn take_message(buffer: &mut BytesMut) -> Result<Option<BytesMut>> {
    let Some(mut header) = buffer.get(..HEADER_BYTES) else { return Ok(None) };
    let (flag, length) = (header.get_u8(), header.get_u32() as usize);
    (flag == MESSAGE).ok_or_else(|| Code::InvalidRequest.because("compressed frames are not supported"))?;
    (length <= MAX_MESSAGE_BYTES).ok_or_else(|| {
        Code::TooLarge.because(format!("a message may hold {} MiB", MAX_MESSAGE_BYTES >> 20))
    })?;
    Ok((buffer.len() >= HEADER_BYTES + length)
        .then(|| buffer.split_to(HEADER_BYTES + length).split_off(HEADER_BYTES)))
}

/// A streaming call.
pub struct Call {
    body: BodyDataStream,
    buffer: BytesMut,
    pub timeout: Option<Duration>,
    began: Instant,
    keepalive: Duration,
}

fn number(headers: &HeaderMap, name: &str) -> Option<u64> {
    headers.get(name)?.to_str().ok()?.parse().ok().filter(|&number| number > 0)
}

impl<S: Send + Sync> FromRequest<S> for Call {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Result<Self, Failure> {
        let headers = request.headers();
        (headers
            .get(header::CONTENT_TYPE)
            .is_some_and(|given| given.as_bytes().starts_with(CONTENT_TYPE.as_bytes())))
        .ok_or_else(|| Code::UnsupportedMediaType.because(format!("send this call as {CONTENT_TYPE}")))?;
        Ok(Self {
            timeout: number(headers, "connect-timeout-ms").map(Duration::from_millis),
            keepalive: Duration::from_secs(
                number(headers, "keepalive-ping-interval").unwrap_or(DEFAULT_KEEPALIVE_SECS),
            ),
            began: Instant::now(),
            body: request.into_body().into_data_stream(),
            buffer: BytesMut::new(),
        })
    }
}

pub fn timed_out() -> Error {
    Code::TimedOut.because("the call's timeout has passed")
}

impl Call {
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        loop {
            if let Some(message) = take_message(&mut self.buffer)? {
                return parse(&message).map(Some);
            }
            match self.body.next().await {
                Some(Ok(data)) => self.buffer.extend_from_slice(&data),
                None if self.buffer.is_empty() => return Ok(None),
                _ => return Err(Code::InvalidRequest.because("the body broke off within a frame")),
            }
        }
    }

    pub async fn request<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.next().await?.ok_or_else(|| Code::InvalidRequest.because("the body holds no message"))
    }

    /// Sends `events` until they end or the timeout passes, and `keepalive` in every silence.
    pub fn reply(
        self,
        keepalive: Value,
        events: impl Stream<Item = Result<Value>> + Send + 'static,
    ) -> Reply {
        let deadline = self.timeout.and_then(|timeout| self.began.checked_add(timeout));
        let (keepalive, interval) = (frame(MESSAGE, &keepalive), self.keepalive);
        let frames = stream::unfold(Some(Box::pin(events)), move |events| {
            let keepalive = keepalive.clone();
            async move {
                let mut events = events?;
                let overdue = async {
                    sleep_until(deadline?).await;
                    Some(())
                };
                let event = tokio::select! {
                    biased;
                    Some(()) = overdue => Some(Err(timed_out())),
                    event = events.next() => event,
                    () = sleep(interval) => return Some((keepalive, Some(events))),
                };
                Some(match event {
                    Some(Ok(message)) => (frame(MESSAGE, &message), Some(events)),
                    ending => (end(ending.and_then(Result::err).as_ref()), None),
                })
            }
        });
        Ok(respond(Body::from_stream(frames.map(Ok::<_, Error>))))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn messages_come_out_whole_however_the_bytes_arrive(texts: Vec<String>, piece in 1..40usize) {
            let wire: Vec<u8> = texts.iter().flat_map(|text| frame(MESSAGE, &json!(text))).collect();
            let (mut buffer, mut read) = (BytesMut::new(), Vec::<String>::new());
            for bytes in wire.chunks(piece) {
                buffer.extend_from_slice(bytes);
                while let Some(message) = take_message(&mut buffer).unwrap() {
                    read.push(serde_json::from_slice(&message).unwrap());
                }
            }
            prop_assert_eq!((read, buffer.len()), (texts, 0));
        }
    }

    #[test]
    fn a_huge_length_is_refused_before_its_bytes_come() {
        let refused = take_message(&mut BytesMut::from(&[0, 0xff, 0xff, 0xff, 0xff][..]));
        assert_eq!(refused.unwrap_err().code, Code::TooLarge);
    }
}
