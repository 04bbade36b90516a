//! Loopback ports for child processes, which cannot be handed an open socket.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};

use anyhow::{Context, Result};

/// A TCP port that stays ours, also while its server restarts.
///
/// It lies below the range that the kernel gives to outgoing connections, and the UDP port of the
/// same number serves as a lock against other labs, in this process or another.
pub(crate) struct Port {
    pub number: u16,
    _lock: UdpSocket,
}

impl Port {
    pub fn reserve() -> Result<Self> {
        let attempt = |number| {
            let lock = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            TcpListener::bind((Ipv4Addr::LOCALHOST, number)).is_ok().then_some(Self { number, _lock: lock })
        };
        (0..1000).find_map(|_| attempt(rand::random_range(20_000..30_000))).context("no free port on loopback")
    }

    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.number).into()
    }
}
