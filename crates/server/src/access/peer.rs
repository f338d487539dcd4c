//! Finds the user at the other end of a loopback TCP connection.
//!
//! One `sock_diag(7)` request names the peer's socket exactly, which the kernel answers from a hash table.
//! Reading `/proc/net/tcp` instead would cost milliseconds on every connection.

use std::io;
use std::net::{IpAddr, SocketAddr};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLM_F_REQUEST: u16 = 1;
const IPPROTO_TCP: u8 = 6;
const TCP_LISTEN: u8 = 10;
const REQUEST_LENGTH: u32 = 72;

// Offsets in the reply: a `nlmsghdr`, then an `inet_diag_msg` or a negative errno.
const KIND: usize = 4;
const ERRNO: usize = 16;
const STATE: usize = 17;
const UID: usize = 80;
const INODE: usize = 84;

pub fn tcp_peer_uid(local: SocketAddr, peer: SocketAddr) -> io::Result<u32> {
    let socket = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    )?;
    rustix::net::send(&socket, &request(peer, local), SendFlags::empty())?;
    // The kernel has answered by the time `send` returns. Bytes it does not fill stay zero.
    let mut reply = [0; INODE + 4];
    rustix::net::recv(&socket, &mut reply, RecvFlags::DONTWAIT)?;
    let word = |at: usize| u32::from_ne_bytes([reply[at], reply[at + 1], reply[at + 2], reply[at + 3]]);
    if u16::from_ne_bytes([reply[KIND], reply[KIND + 1]]) != SOCK_DIAG_BY_FAMILY {
        return Err(io::Error::from_raw_os_error(word(ERRNO).cast_signed().wrapping_neg()));
    }
    // A closed socket has no inode and is reported as root's; a vanished one can match a listener instead.
    if word(INODE) == 0 || reply[STATE] == TCP_LISTEN {
        return Err(io::ErrorKind::NotConnected.into());
    }
    Ok(word(UID))
}

/// A `nlmsghdr` and an `inet_diag_req_v2` for the socket that is bound to `from` and connected to `to`.
fn request(from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    let family = if from.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let (sequence_and_sender, all_states, any_interface, no_cookie) = ([0; 8], [0xff; 4], [0; 4], [0xff; 8]);
    [
        &REQUEST_LENGTH.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &NLM_F_REQUEST.to_ne_bytes(),
        &sequence_and_sender,
        &[family.as_raw().to_le_bytes()[0], IPPROTO_TCP, 0, 0],
        &all_states,
        &from.port().to_be_bytes(),
        &to.port().to_be_bytes(),
        &padded(from.ip()),
        &padded(to.ip()),
        &any_interface,
        &no_cookie,
    ]
    .concat()
}

fn padded(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(address) => address.octets(),
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn names_an_open_peer_and_never_a_closed_one() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let local = listener.local_addr().unwrap();
        let client = TcpStream::connect(local).unwrap();
        let (_accepted, peer) = listener.accept().unwrap();
        assert_eq!(tcp_peer_uid(local, peer).unwrap(), rustix::process::geteuid().as_raw());
        drop(client);
        assert!(tcp_peer_uid(local, peer).is_err());
    }

    #[test]
    fn a_listener_is_not_a_peer() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        assert!(tcp_peer_uid("127.0.0.1:1".parse().unwrap(), listener.local_addr().unwrap()).is_err());
    }
}
