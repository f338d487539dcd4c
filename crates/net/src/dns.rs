//! The guest's resolver: the host's, for the names that the policy allows.

use std::io;
use std::net::SocketAddrV4;
use std::time::SystemTime;

use hickory_resolver::proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_resolver::proto::rr::{DNSClass, RData, Record, RecordType};
use sandfork_api::{Outcome, Protocol};
use sandfork_protocol::network::GATEWAY;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::flows::Connection;
use crate::packet::MAX_DATAGRAM;
use crate::uplink::Unresolved;
use crate::{Network, domain, hold};

pub const SERVER: SocketAddrV4 = SocketAddrV4::new(GATEWAY, 53);
/// The host's loopback address, for a sandbox that may reach it.
const HOST_NAME: &str = "host.sandfork.internal";
/// A program that keeps an answer into a fork would use an address that the fork has not seen resolved.
const TTL: u32 = 5;
const MAX_QUERY: u16 = 4096;

/// `None` if it is no query.
pub async fn answer(network: &Network, query: &[u8], is_datagram: bool) -> Option<Vec<u8>> {
    let query = Message::from_vec(query.get(..query.len().min(MAX_QUERY.into()))?).ok()?;
    (query.metadata.message_type == MessageType::Query).then_some(())?;
    let mut reply = Message::response(query.metadata.id, query.metadata.op_code);
    reply.metadata.recursion_desired = query.metadata.recursion_desired;
    reply.metadata.recursion_available = true;
    let found = match &query.queries[..] {
        [question] if query.metadata.op_code == OpCode::Query && question.query_class == DNSClass::IN => {
            reply.add_query(question.clone());
            look_up(network, question).await.map(|found| {
                found.into_iter().map(|data| Record::from_rdata(question.name.clone(), TTL, data)).collect()
            })
        }
        _ => Err(ResponseCode::NotImp),
    };
    match found {
        Ok(answers) => reply.answers = answers,
        Err(code) => reply.metadata.response_code = code,
    }
    let room = if is_datagram { usize::from(query.max_payload()).min(MAX_DATAGRAM) } else { u16::MAX.into() };
    reply.to_vec().ok().filter(|whole| whole.len() <= room).or_else(|| reply.truncate().to_vec().ok())
}

async fn look_up(network: &Network, question: &Query) -> Result<Vec<RData>, ResponseCode> {
    let name = domain::canonical(&question.name.to_ascii()).ok_or(ResponseCode::NXDomain)?;
    let log = |outcome, reason| network.log.add(Protocol::Dns, None, Some(&name), outcome, reason);
    if name == HOST_NAME {
        return Ok(Vec::from_iter(
            (question.query_type == RecordType::A).then_some(RData::A(GATEWAY.into())),
        ));
    }
    if let Err(refusal) = network.policy().judge_lookup(&name) {
        log(Outcome::Denied, Some(refusal));
        return Err(ResponseCode::NXDomain);
    }
    // The guest has no IPv6.
    if question.query_type == RecordType::AAAA {
        return Ok(Vec::new());
    }
    let found = network.uplink.look_up(&name, question.query_type).await.map_err(|unresolved| {
        let (code, reason) = match unresolved {
            Unresolved::NoSuchName => (ResponseCode::NXDomain, "there is no such name".into()),
            Unresolved::Failed(why) => (ResponseCode::ServFail, why),
        };
        log(Outcome::Failed, Some(reason));
        code
    })?;
    log(Outcome::Allowed, None);
    for data in &found {
        if let RData::A(address) = data {
            hold(&network.resolved).note((address.0, name.clone(), SystemTime::now()));
        }
    }
    Ok(found)
}

pub async fn serve_stream(network: &Network, mut guest: Connection) -> io::Result<()> {
    while let Ok(length @ ..=MAX_QUERY) = guest.read_u16().await {
        let mut query = vec![0; length.into()];
        guest.read_exact(&mut query).await?;
        let _turn = network.lookups.acquire().await;
        let answer = answer(network, &query, false).await.ok_or(io::ErrorKind::InvalidData)?;
        let length = u16::try_from(answer.len()).map_err(io::Error::other)?;
        guest.write_all(&[&length.to_be_bytes(), &answer[..]].concat()).await?;
    }
    Ok(())
}
