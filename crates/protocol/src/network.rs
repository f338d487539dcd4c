//! The same in every guest, since no two share a network. RFC 7335 keeps these addresses off every real one.

use std::net::Ipv4Addr;

pub const GUEST: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
pub const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 252);
/// It answers DNS queries. Its other ports stand for the host's loopback address.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);
pub const GUEST_MAC: [u8; 6] = [6, 0, 0, 0, 0, 2];
pub const GATEWAY_MAC: [u8; 6] = [6, 0, 0, 0, 0, 1];
/// A packet costs the guest about the same whatever its size. Larger ones would need more contiguous memory
/// than the host's kernel promises.
pub const MTU: u16 = 32_000;
/// Where the guest keeps every certificate that it trusts.
pub const CA_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
