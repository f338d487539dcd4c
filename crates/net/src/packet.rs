//! Reads the guest's frames, and writes those that no TCP connection writes for itself.

use std::net::{Ipv4Addr, SocketAddrV4};

use sandfork_protocol::network::{GATEWAY, GATEWAY_MAC, GUEST, GUEST_MAC, MTU};
use smoltcp::phy::{Checksum, ChecksumCapabilities};
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, ETHERNET_HEADER_LEN, EthernetAddress, EthernetFrame, EthernetProtocol,
    IPV4_HEADER_LEN, Icmpv4DstUnreachable, Icmpv4Message, Icmpv4Packet, IpProtocol, Ipv4Packet, Ipv4Repr,
    TcpControl, TcpPacket, TcpRepr, TcpSeqNumber, UDP_HEADER_LEN, UdpPacket, UdpRepr,
};

pub const MAX_DATAGRAM: usize = MTU as usize - IPV4_HEADER_LEN - UDP_HEADER_LEN;

/// One conversation of the guest, whose own address is always the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ends {
    pub guest_port: u16,
    pub peer: SocketAddrV4,
}

pub enum Arrival<'a> {
    Tcp {
        ends: Ends,
        segment: TcpPacket<&'a [u8]>,
        packet: &'a [u8],
    },
    Udp {
        ends: Ends,
        payload: &'a [u8],
    },
    /// It needs nothing but this frame in reply.
    Answered(Vec<u8>),
}

/// No wire can damage a frame, and a guest may leave its sums to the card.
pub fn checksums() -> ChecksumCapabilities {
    let mut sums = ChecksumCapabilities::default();
    (sums.ipv4, sums.tcp, sums.udp) = (Checksum::Tx, Checksum::Tx, Checksum::Tx);
    sums
}

/// `None` for what is dropped: IPv6, fragments, other senders' packets, and whatever is malformed.
pub fn read(frame: &[u8]) -> Option<Arrival<'_>> {
    let frame = EthernetFrame::new_checked(frame).ok()?;
    let packet = match frame.ethertype() {
        EthernetProtocol::Arp => return answer_arp(frame.payload()).map(Arrival::Answered),
        EthernetProtocol::Ipv4 => frame.payload(),
        _ => return None,
    };
    let ip = Ipv4Packet::new_checked(packet).ok()?;
    let header = Ipv4Repr::parse(&ip, &checksums()).ok()?;
    (header.src_addr == GUEST && !ip.more_frags() && ip.frag_offset() == 0).then_some(())?;
    let ends = |guest_port, port| {
        (guest_port != 0 && port != 0)
            .then(|| Ends { guest_port, peer: SocketAddrV4::new(header.dst_addr, port) })
    };
    match header.next_header {
        IpProtocol::Tcp => {
            let segment = TcpPacket::new_checked(ip.payload()).ok()?;
            Some(Arrival::Tcp { ends: ends(segment.src_port(), segment.dst_port())?, segment, packet })
        }
        IpProtocol::Udp => {
            let datagram = UdpPacket::new_checked(ip.payload()).ok()?;
            Some(Arrival::Udp {
                ends: ends(datagram.src_port(), datagram.dst_port())?,
                payload: datagram.payload(),
            })
        }
        IpProtocol::Icmp => answer_ping(header, ip.payload()).map(Arrival::Answered),
        _ => None,
    }
}

/// A frame to the guest, whose payload of `length` bytes `fill` writes.
pub fn frame<T>(kind: EthernetProtocol, length: usize, fill: impl FnOnce(&mut [u8]) -> T) -> (Vec<u8>, T) {
    let mut frame = EthernetFrame::new_unchecked(vec![0; ETHERNET_HEADER_LEN + length]);
    frame.set_dst_addr(EthernetAddress(GUEST_MAC));
    frame.set_src_addr(EthernetAddress(GATEWAY_MAC));
    frame.set_ethertype(kind);
    let filled = fill(frame.payload_mut());
    (frame.into_inner(), filled)
}

fn header(src_addr: Ipv4Addr, dst_addr: Ipv4Addr, next_header: IpProtocol, payload_len: usize) -> Ipv4Repr {
    Ipv4Repr { src_addr, dst_addr, next_header, payload_len, hop_limit: 64 }
}

fn ipv4(from: Ipv4Addr, protocol: IpProtocol, length: usize, fill: impl FnOnce(&mut [u8])) -> Vec<u8> {
    let write = |bytes: &mut [u8]| {
        let mut packet = Ipv4Packet::new_unchecked(bytes);
        header(from, GUEST, protocol, length).emit(&mut packet, &checksums());
        fill(packet.payload_mut());
    };
    frame(EthernetProtocol::Ipv4, IPV4_HEADER_LEN + length, write).0
}

fn answer_arp(request: &[u8]) -> Option<Vec<u8>> {
    let request = ArpRepr::parse(&ArpPacket::new_checked(request).ok()?).ok()?;
    let ArpRepr::EthernetIpv4 { operation: ArpOperation::Request, target_protocol_addr: GATEWAY, .. } =
        request
    else {
        return None;
    };
    let reply = ArpRepr::EthernetIpv4 {
        operation: ArpOperation::Reply,
        source_hardware_addr: EthernetAddress(GATEWAY_MAC),
        source_protocol_addr: GATEWAY,
        target_hardware_addr: EthernetAddress(GUEST_MAC),
        target_protocol_addr: GUEST,
    };
    Some(
        frame(EthernetProtocol::Arp, reply.buffer_len(), |bytes| {
            reply.emit(&mut ArpPacket::new_unchecked(bytes))
        })
        .0,
    )
}

fn icmp(kind: Icmpv4Message, code: u8, parts: [&[u8]; 2]) -> Vec<u8> {
    let content = parts.concat();
    ipv4(GATEWAY, IpProtocol::Icmp, content.len(), |bytes| {
        bytes.copy_from_slice(&content);
        let mut message = Icmpv4Packet::new_unchecked(bytes);
        message.set_msg_type(kind);
        message.set_msg_code(code);
        message.fill_checksum();
    })
}

/// `start` is the first 8 bytes of what `about` carried, by which the guest finds the socket.
fn unreachable(why: Icmpv4DstUnreachable, about: Ipv4Repr, start: &[u8]) -> Vec<u8> {
    let mut quote = [0; 8 + IPV4_HEADER_LEN];
    about.emit(&mut Ipv4Packet::new_unchecked(&mut quote[8..]), &checksums());
    icmp(Icmpv4Message::DstUnreachable, why.into(), [&quote, start])
}

/// Pinging the world takes a privilege that the daemon need not have, so the guest is told at once.
fn answer_ping(about: Ipv4Repr, message: &[u8]) -> Option<Vec<u8>> {
    (Icmpv4Packet::new_checked(message).ok()?.msg_type() == Icmpv4Message::EchoRequest).then(|| {
        match about.dst_addr {
            GATEWAY => icmp(Icmpv4Message::EchoReply, 0, [message, &[]]),
            _ => unreachable(Icmpv4DstUnreachable::CommProhibited, about, &message[..8]),
        }
    })
}

impl Ends {
    /// `payload` holds at most [`MAX_DATAGRAM`] bytes.
    pub fn datagram(self, payload: &[u8]) -> Vec<u8> {
        let (from, ports) =
            (*self.peer.ip(), UdpRepr { src_port: self.peer.port(), dst_port: self.guest_port });
        ipv4(from, IpProtocol::Udp, UDP_HEADER_LEN + payload.len(), |bytes| {
            let (mut packet, fill) =
                (UdpPacket::new_unchecked(bytes), |to: &mut [u8]| to.copy_from_slice(payload));
            ports.emit(&mut packet, &from.into(), &GUEST.into(), payload.len(), fill, &checksums());
        })
    }

    pub fn datagram_refusal(self) -> Vec<u8> {
        let start = [self.guest_port, self.peer.port(), 8, 0].map(u16::to_be_bytes);
        let about = header(GUEST, *self.peer.ip(), IpProtocol::Udp, UDP_HEADER_LEN);
        unreachable(Icmpv4DstUnreachable::PortUnreachable, about, start.as_flattened())
    }

    fn segment(
        self,
        control: TcpControl,
        seq_number: TcpSeqNumber,
        ack_number: Option<TcpSeqNumber>,
    ) -> Vec<u8> {
        let segment = TcpRepr {
            src_port: self.peer.port(),
            dst_port: self.guest_port,
            control,
            seq_number,
            ack_number,
            window_len: 0,
            window_scale: None,
            max_seg_size: None,
            sack_permitted: false,
            sack_ranges: [None; 3],
            timestamp: None,
            payload: &[],
        };
        let from = *self.peer.ip();
        ipv4(from, IpProtocol::Tcp, segment.buffer_len(), |bytes| {
            segment.emit(&mut TcpPacket::new_unchecked(bytes), &from.into(), &GUEST.into(), &checksums());
        })
    }

    /// What a closed port says to `segment` (RFC 9293, 3.10.7.1).
    pub fn reset(self, segment: &TcpPacket<&[u8]>) -> Vec<u8> {
        if segment.ack() {
            return self.segment(TcpControl::Rst, segment.ack_number(), None);
        }
        self.segment(TcpControl::Rst, TcpSeqNumber(0), Some(segment.seq_number() + segment.segment_len()))
    }

    /// A reset needs the right sequence number. The guest's answer to a stray SYN gives it away (RFC 5961, 4.2).
    pub fn stray_syn(self) -> Vec<u8> {
        self.segment(TcpControl::Syn, TcpSeqNumber(0), None)
    }
}

/// For tests: `frame` as if the guest had sent it.
#[cfg(test)]
pub fn from_guest(ends: Ends, frame: impl Fn(Ends) -> Vec<u8>) -> Vec<u8> {
    let mut frame =
        frame(Ends { guest_port: ends.peer.port(), peer: SocketAddrV4::new(GUEST, ends.guest_port) });
    Ipv4Packet::new_unchecked(&mut frame[ETHERNET_HEADER_LEN..]).set_dst_addr(*ends.peer.ip());
    frame
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn ends() -> impl Strategy<Value = Ends> {
        (1..=u16::MAX, any::<Ipv4Addr>(), 1..=u16::MAX)
            .prop_map(|(guest_port, ip, port)| Ends { guest_port, peer: SocketAddrV4::new(ip, port) })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 4096, ..ProptestConfig::default() })]

        #[test]
        fn a_datagram_reads_back(sent in ends(), content: Vec<u8>) {
            let frame = from_guest(sent, |ends| ends.datagram(&content));
            let Some(Arrival::Udp { ends, payload }) = read(&frame) else { panic!("it was dropped") };
            prop_assert_eq!((ends, payload), (sent, &content[..]));
        }

        #[test]
        fn a_damaged_frame_is_dropped_or_answered_within_bounds(
            ends in ends(),
            protocol in prop::sample::select(&[1u8, 6, 17][..]),
            damage in prop::collection::vec((0..54usize, any::<u8>()), 0..4),
            length in 0..120usize,
        ) {
            let mut frame = from_guest(ends, Ends::stray_syn);
            frame[23] = protocol;
            damage.into_iter().for_each(|(at, byte)| frame[at] = byte);
            frame.resize(length, 0);
            let reply = match read(&frame) {
                Some(Arrival::Tcp { ends, segment, .. }) => ends.reset(&segment),
                Some(Arrival::Udp { ends, .. }) => ends.datagram_refusal(),
                Some(Arrival::Answered(reply)) => reply,
                None => Vec::new(),
            };
            prop_assert!(reply.len() <= length.max(70));
        }
    }
}
