//! The guest's interfaces, set up once at boot.

use std::fs;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use libc::__c_anonymous_ifr_ifru as Value;
use rustix::net::{AddressFamily, SocketType};
use sandfork_protocol::network::{GATEWAY, GATEWAY_MAC, GUEST, MTU, NETMASK};

const CARD: &str = "eth0";

fn socket_address(family: u16, data: &[u8]) -> libc::sockaddr {
    let mut address = libc::sockaddr { sa_family: family, sa_data: [0; 14] };
    address.sa_data.iter_mut().zip(data).for_each(|(to, from)| *to = from.cast_signed());
    address
}

fn inet(ip: Ipv4Addr) -> libc::sockaddr {
    socket_address(AddressFamily::INET.as_raw(), &[&[0, 0], &ip.octets()[..]].concat())
}

fn device(name: &str) -> [libc::c_char; libc::IFNAMSIZ] {
    std::array::from_fn(|index| name.as_bytes().get(index).map_or(0, |byte| byte.cast_signed()))
}

/// # Safety
/// `operation` must read one `T`.
unsafe fn control<T>(socket: &OwnedFd, operation: libc::Ioctl, request: &T) -> io::Result<()> {
    // SAFETY: the caller vouches for the type, and the reference for the lifetime.
    (unsafe { libc::ioctl(socket.as_raw_fd(), operation, request) } >= 0).ok_or_else(io::Error::last_os_error)
}

pub fn bring_up() -> Result<()> {
    // With no address of that kind, programs do not wait for it.
    fs::write(format!("/proc/sys/net/ipv6/conf/{CARD}/disable_ipv6"), "1")?;
    // The default has room for only a few of our packets.
    fs::write("/proc/sys/net/ipv4/tcp_rmem", "4096 524288 4194304")?;
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let up = Value { ifru_flags: i16::try_from(libc::IFF_UP | libc::IFF_BROADCAST | libc::IFF_MULTICAST)? };
    let steps = [
        ("lo", libc::SIOCSIFFLAGS, Value { ifru_flags: i16::try_from(libc::IFF_UP)? }),
        (CARD, libc::SIOCSIFMTU, Value { ifru_mtu: MTU.into() }),
        (CARD, libc::SIOCSIFADDR, Value { ifru_addr: inet(GUEST) }),
        (CARD, libc::SIOCSIFNETMASK, Value { ifru_netmask: inet(NETMASK) }),
        (CARD, libc::SIOCSIFFLAGS, up),
    ];
    for (name, operation, value) in steps {
        // SAFETY: each of these reads an `ifreq`.
        unsafe { control(&socket, operation, &libc::ifreq { ifr_name: device(name), ifr_ifru: value }) }
            .with_context(|| format!("configure {name}"))?;
    }
    // SAFETY: all zeros is a route with no device, and an empty neighbour.
    let (mut route, mut neighbour): (libc::rtentry, libc::arpreq) = unsafe { std::mem::zeroed() };
    (route.rt_dst, route.rt_genmask) = (inet(Ipv4Addr::UNSPECIFIED), inet(Ipv4Addr::UNSPECIFIED));
    (route.rt_gateway, route.rt_flags) = (inet(GATEWAY), libc::RTF_UP | libc::RTF_GATEWAY);
    (neighbour.arp_pa, neighbour.arp_ha) = (inet(GATEWAY), socket_address(libc::ARPHRD_ETHER, &GATEWAY_MAC));
    (neighbour.arp_dev, neighbour.arp_flags) = (device(CARD), libc::ATF_COM | libc::ATF_PERM);
    // SAFETY: they read an `rtentry` and an `arpreq`.
    unsafe {
        control(&socket, libc::SIOCADDRT, &route).and_then(|()| control(&socket, libc::SIOCSARP, &neighbour))
    }
    .context("add the gateway")
}
