//! One running criterion executable, driven as `cargo criterion` drives it.
//!
//! Given a port in [`PORT_VARIABLE`], criterion reports there in place of analysing and writing
//! files, and waits for an answer after each benchmark. So three processes can take turns.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::gate::launch::{Launch, last_words};
use crate::{process, shutdown};

pub const PORT_VARIABLE: &str = "CARGO_CRITERION_PORT";
/// The runner's name, and three bytes of version that criterion only logs.
const RUNNER_HELLO: &[u8] = b"cargo-criterion\x01\x01\x00";
const LONGEST_MESSAGE: u32 = 64 << 20;

pub enum Event {
    Skipped(String),
    Begun(String),
    Measured(String, Samples),
}

/// Each sample's iterations, and its whole time in nanoseconds.
#[derive(Deserialize)]
pub struct Samples {
    pub iters: Vec<f64>,
    pub times: Vec<f64>,
}

pub struct BenchProcess {
    launch: Launch,
    child: Child,
    errors: File,
    /// `None` if it ended without making a `Criterion`.
    socket: Option<TcpStream>,
    /// It waits to be told to go on.
    is_paused: bool,
    /// Criterion's major and minor version.
    pub version: [u8; 2],
}

impl BenchProcess {
    pub fn start(launch: Launch) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let errors = tempfile::tempfile()?;
        let mut command = launch.command();
        command.env(PORT_VARIABLE, listener.local_addr()?.port().to_string());
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(errors.try_clone()?);
        let child = command.spawn()?;
        let mut process =
            Self { launch, child, errors, socket: None, is_paused: false, version: [0; 2] };
        if let Some(mut socket) = process.accept(&listener)? {
            // "Criterion", its version, and the protocol's version and format as 16-bit numbers.
            let mut hello = [0; 16];
            let greeted =
                socket.write_all(RUNNER_HELLO).and_then(|()| socket.read_exact(&mut hello));
            greeted.map_err(|cause| process.explain(&cause))?;
            ensure!(
                hello.starts_with(b"Criterion") && hello.ends_with(&[0, 1, 0, 1]),
                "its criterion speaks a protocol that this tokscope does not; use criterion 0.8"
            );
            process.version = [hello[9], hello[10]];
            process.socket = Some(socket);
        }
        Ok(process)
    }

    fn accept(&mut self, listener: &TcpListener) -> Result<Option<TcpStream>> {
        listener.set_nonblocking(true)?;
        let started = Instant::now();
        while self.child.try_wait()?.is_none() {
            match listener.accept() {
                Ok((socket, _)) => {
                    socket.set_nonblocking(false)?;
                    socket.set_nodelay(true)?;
                    socket.set_read_timeout(Some(self.launch.timeout))?;
                    return Ok(Some(socket));
                }
                Err(cause) if cause.kind() != ErrorKind::WouldBlock => return Err(cause.into()),
                Err(_) if started.elapsed() > self.launch.timeout => {
                    return Err(self.launch.give_up());
                }
                Err(_) => std::thread::sleep(Duration::from_micros(200)),
            }
        }
        Ok(None)
    }

    /// Lets it run to the next event. After a measurement it stands still until the next call.
    /// `None` once it has ended well.
    pub fn next(&mut self) -> Result<Option<Event>> {
        loop {
            let message = match self.receive() {
                Ok(message) => message,
                Err(cause) if cause.kind() == ErrorKind::UnexpectedEof && self.ended_well() => {
                    return Ok(None);
                }
                Err(cause) => return Err(self.explain(&cause)),
            };
            let Some((kind, fields)) = message.as_object().and_then(|it| it.iter().next()) else {
                continue;
            };
            let parts =
                ["group_id", "function_id", "value_str"].map(|it| fields["id"][it].as_str());
            let id = itertools::join(parts.iter().flatten(), "/");
            self.is_paused = matches!(&**kind, "MeasurementComplete" | "FinishedBenchmarkGroup");
            return Ok(Some(match &**kind {
                "SkippingBenchmark" => Event::Skipped(id),
                "BeginningBenchmark" => Event::Begun(id),
                "MeasurementComplete" => Event::Measured(id, Samples::deserialize(fields)?),
                _ => continue,
            }));
        }
    }

    /// A message is its length in four bytes, and then CBOR.
    fn receive(&mut self) -> io::Result<Value> {
        let socket = self.socket.as_mut().ok_or(ErrorKind::UnexpectedEof)?;
        if std::mem::take(&mut self.is_paused) {
            let mut body = Vec::new();
            ciborium::into_writer("Continue", &mut body).map_err(io::Error::other)?;
            socket.write_all(&[&(body.len() as u32).to_be_bytes(), &body[..]].concat())?;
        }
        let mut length = [0; 4];
        socket.read_exact(&mut length)?;
        // Criterion writes the two parts apart, and TCP would hold the second back for 40 ms.
        #[cfg(target_os = "linux")]
        std::os::linux::net::TcpStreamExt::set_quickack(socket, true)?;
        let mut body = vec![0; u32::from_be_bytes(length).min(LONGEST_MESSAGE) as usize];
        socket.read_exact(&mut body)?;
        ciborium::from_reader(&body[..]).map_err(io::Error::other)
    }

    fn ended_well(&mut self) -> bool {
        // Its socket closes a moment before it exits.
        let started = Instant::now();
        while matches!(self.child.try_wait(), Ok(None)) && started.elapsed() < self.launch.timeout {
            std::thread::sleep(Duration::from_millis(1));
        }
        matches!(self.child.try_wait(), Ok(Some(status)) if status.success())
    }

    fn explain(&mut self, cause: &io::Error) -> anyhow::Error {
        shutdown::wait_if_ending();
        match cause.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => return self.launch.give_up(),
            ErrorKind::Other => return anyhow!("its message cannot be read: {cause}"),
            _ => self.ended_well(),
        };
        match self.child.try_wait() {
            Ok(Some(status)) => anyhow!("it ended: {}", last_words(&self.errors, status)),
            _ => self.launch.give_up(),
        }
    }
}

impl Drop for BenchProcess {
    fn drop(&mut self) {
        process::kill(&mut self.child);
    }
}
