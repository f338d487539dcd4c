//! The socket through which the daemon exchanges Ethernet frames with a guest, one in each datagram.
//!
//! The VMM is left holding the daemon's end. So the wire never breaks, and any later daemon can take a copy.
//! Nothing here allocates, since it may run between `fork` and `exec`.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, IntoRawFd, OwnedFd, RawFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use sandfork_protocol::network::MTU;
use serde::{Deserialize, Serialize};

pub(crate) const DAEMON_END: RawFd = 3;
/// The program's descriptor for [`Wire::Socket`].
pub const PROGRAM_END: RawFd = 4;
/// The device of [`Wire::Tap`].
pub const TAP: &str = "tap0";
/// The host's own limit is usually lower, and then applies.
const BUFFER: usize = 2 << 20;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wire {
    #[default]
    Socket,
    /// It needs a network namespace that is this process's own.
    Tap,
}

impl Wire {
    /// `user` is who may open the device.
    pub(crate) fn make(self, user: u32) -> io::Result<[Option<OwnedFd>; 2]> {
        let (ours, theirs) = match self {
            Self::Tap => (make_tap(user)?, None),
            Self::Socket => {
                let pair = rustix::net::socketpair(
                    AddressFamily::UNIX,
                    SocketType::DGRAM,
                    SocketFlags::CLOEXEC,
                    None,
                )?;
                (pair.0, Some(pair.1))
            }
        };
        let ends = [Some(ours), theirs];
        for end in ends.iter().flatten() {
            sockopt::set_socket_send_buffer_size(end, BUFFER)?;
            sockopt::set_socket_recv_buffer_size(end, BUFFER)?;
        }
        Ok(ends)
    }
}

/// Leaves the ends at their numbers, open across `exec`. Whatever had those numbers is closed.
pub(crate) fn hand_over(ends: [Option<OwnedFd>; 2]) -> io::Result<()> {
    let clear = ends.map(|end| end.map(|end| rustix::io::fcntl_dupfd_cloexec(end, PROGRAM_END + 1)));
    for (end, number) in clear.into_iter().zip([DAEMON_END, PROGRAM_END]) {
        // SAFETY: it takes only numbers, and the caller uses no other descriptor afterwards.
        end.transpose()?.map_or(Ok(()), |end| check(unsafe { libc::dup2(end.into_raw_fd(), number) }))?;
    }
    Ok(())
}

fn check(result: libc::c_int) -> io::Result<()> {
    (result >= 0).ok_or_else(io::Error::last_os_error)
}

fn configure(
    through: impl AsFd,
    operation: libc::Ioctl,
    value: libc::__c_anonymous_ifr_ifru,
) -> io::Result<()> {
    let mut request = libc::ifreq { ifr_name: [0; libc::IFNAMSIZ], ifr_ifru: value };
    request.ifr_name.iter_mut().zip(TAP.bytes()).for_each(|(to, from)| *to = from.cast_signed());
    // SAFETY: each operation that is passed here reads and writes one `ifreq`.
    check(unsafe { libc::ioctl(through.as_fd().as_raw_fd(), operation, &mut request) })
}

/// Made ahead and left to the VMM's user, because making one takes a capability. Returns a socket on it.
fn make_tap(user: u32) -> io::Result<OwnedFd> {
    use libc::__c_anonymous_ifr_ifru as Value;
    let short =
        |flags: i32| Value { ifru_flags: i16::try_from(flags).expect("these flags are in the low bits") };
    let tun = File::options().read(true).write(true).open("/dev/net/tun")?;
    configure(&tun, libc::TUNSETIFF, short(libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR))?;
    // SAFETY: these take numbers.
    unsafe {
        check(libc::ioctl(tun.as_raw_fd(), libc::TUNSETOWNER, libc::c_ulong::from(user)))?;
        check(libc::ioctl(tun.as_raw_fd(), libc::TUNSETPERSIST, 1usize))?;
    }
    // Or the host's kernel would talk to the guest. It has no such file if it has no IPv6.
    let _ = std::fs::write("/proc/sys/net/ipv6/conf/tap0/disable_ipv6", "1");
    let socket =
        rustix::net::socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    configure(&socket, libc::SIOCSIFMTU, Value { ifru_mtu: MTU.into() })?;
    configure(&socket, libc::SIOCSIFFLAGS, short(libc::IFF_UP | libc::IFF_NOARP))?;
    // SAFETY: the structure is all integers.
    let mut address: libc::sockaddr_ll = unsafe { std::mem::zeroed() };
    address.sll_family = AddressFamily::PACKET.as_raw();
    address.sll_protocol = u16::try_from(libc::ETH_P_ALL).expect("it is 3").to_be();
    address.sll_ifindex = rustix::net::netdevice::name_to_index(&socket, TAP)?.cast_signed();
    let length = libc::socklen_t::try_from(size_of_val(&address)).expect("it is 20 bytes");
    // SAFETY: the address is as long as stated.
    check(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), length) })?;
    Ok(socket)
}
