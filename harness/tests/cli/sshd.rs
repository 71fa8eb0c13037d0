//! A real sshd on loopback, behind a relay that can cut its connections.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::support::{Sandbox, finish};

#[derive(Default)]
pub struct Network {
    pub is_down: AtomicBool,
    /// Once, stall the first connection that has sent this many bytes. 0 is never.
    pub stall_after_bytes: AtomicUsize,
    pub sent_bytes: AtomicUsize,
    open: Mutex<Vec<TcpStream>>,
}

impl Network {
    pub fn cut(&self) {
        for stream in self.open.lock().unwrap().drain(..) {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    fn relay(self: &Arc<Self>, mut client: TcpStream, port: u16) -> std::io::Result<()> {
        let mut server = TcpStream::connect(("127.0.0.1", port))?;
        self.open.lock().unwrap().extend([client.try_clone()?, server.try_clone()?]);
        [&client, &server].iter().try_for_each(|stream| stream.set_nodelay(true))?;
        let (mut back_from, mut back_to, network) =
            (server.try_clone()?, client.try_clone()?, self.clone());
        std::thread::spawn(move || {
            let _ = std::io::copy(&mut back_from, &mut back_to);
            back_to.shutdown(Shutdown::Both)
        });
        std::thread::spawn(move || {
            let (mut piece, mut sent) = ([0; 1 << 15], 0);
            while let Ok(count @ 1..) = client.read(&mut piece) {
                sent += count;
                network.sent_bytes.fetch_add(count, SeqCst);
                let spend = |limit| (1..sent).contains(&limit).then_some(0);
                if network.stall_after_bytes.fetch_update(SeqCst, SeqCst, spend).is_ok() {
                    return;
                }
                if server.write_all(&piece[..count]).is_err() {
                    break;
                }
            }
            let _ = server.shutdown(Shutdown::Write);
        });
        Ok(())
    }
}

/// The sandbox's `ssh` reaches it as `board`. Programs in its `remote-bin` come first there, and its
/// `home` is where a login starts.
pub struct Sshd {
    server: Child,
    pub network: Arc<Network>,
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(120), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

impl Sshd {
    pub fn start(sandbox: &Sandbox) -> Self {
        let root = sandbox.path("").display().to_string();
        for key in ["host-key", "user-key"] {
            let mut generate = Command::new("ssh-keygen");
            finish(generate.args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(sandbox.path(key)))
                .with_status(0);
        }
        let listen = || TcpListener::bind("127.0.0.1:0").unwrap();
        let (relay, port) = (listen(), listen().local_addr().unwrap().port());
        sandbox.write("home/.keep", "");
        sandbox.write_script("login", &format!(
            "echo a noisy login; cd {root}home; PATH={root}remote-bin:$PATH; exec sh -c \"$SSH_ORIGINAL_COMMAND\""
        ));
        sandbox.write("sshd-config", format!(
            "ListenAddress 127.0.0.1:{port}\nHostKey {root}host-key\nAuthorizedKeysFile {root}user-key.pub\n\
             StrictModes no\nPidFile none\nPasswordAuthentication no\nForceCommand {root}login\nSetEnv HOME={root}home\n"
        ));
        sandbox.write("known-hosts", format!("board {}", sandbox.read("host-key.pub")));
        sandbox.write("ssh-config", format!(
            "Host board\nHostKeyAlias board\nHost *\nHostName 127.0.0.1\nPort {}\nIdentityFile {root}user-key\n\
             IdentitiesOnly yes\nUserKnownHostsFile {root}known-hosts\nGlobalKnownHostsFile none\n\
             KexAlgorithms curve25519-sha256\n",
            relay.local_addr().unwrap().port()
        ));
        sandbox.write_script("bin/ssh", &format!("exec /usr/bin/ssh -F {root}ssh-config \"$@\""));
        // sshd wants this folder when it runs as root, and only then can we make it.
        let _ = std::fs::create_dir("/run/sshd");
        let mut command = Command::new("/usr/sbin/sshd");
        let server = command
            .args(["-D", "-f"])
            .arg(sandbox.path("sshd-config"))
            .stdin(Stdio::null())
            .spawn();
        let sshd = Self { server: server.unwrap(), network: Arc::default() };
        wait_until("sshd listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        let network = sshd.network.clone();
        std::thread::spawn(move || {
            for client in relay.incoming().flatten().filter(|_| !network.is_down.load(SeqCst)) {
                let _ = network.relay(client, port);
            }
        });
        sshd
    }
}

impl Drop for Sshd {
    fn drop(&mut self) {
        self.network.cut();
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}
