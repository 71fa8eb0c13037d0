//! An OpenAI-compatible HTTP server for a [`Session`](tokscope_engine::Session). It is what
//! `tokscope serve` runs. It prints nothing and handles no signal.
//!
//! ```
//! use std::io::{Read, Write};
//! use std::net::{TcpListener, TcpStream};
//! use tokscope_engine::{Engine, EngineOptions, Model, Session, SessionOptions};
//! use tokscope_server::{Server, Settings};
//!
//! # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/builtin/model.gguf");
//! let model = Model::open(path)?;
//! let tokenizer = model.tokenizer()?;
//! let engine = Engine::new(&model, &EngineOptions::default())?;
//! let session = Session::new(engine, tokenizer.clone(), &SessionOptions::default())?;
//! let server = Server::new(session, tokenizer, model.chat_template()?, Settings::new("fables"))?;
//!
//! let listener = TcpListener::bind("127.0.0.1:0")?;
//! let mut client = TcpStream::connect(listener.local_addr()?)?;
//! let stopper = server.stopper();
//! let serving = std::thread::spawn(move || server.run(listener));
//!
//! client.write_all(b"GET /v1/models HTTP/1.0\r\n\r\n")?;
//! let mut answer = String::new();
//! client.read_to_string(&mut answer)?;
//! assert!(answer.contains(r#""id":"fables""#));
//!
//! stopper.stop();
//! serving.join().unwrap()?;
//! # Ok::<(), anyhow::Error>(())
//! ```

mod body;
mod budget;
mod connections;
mod guard;
mod log;
mod metrics;
mod origin;
mod recent;
mod refusal;
mod reply;
mod request;
mod routes;
mod runner;
mod server;
mod settings;
mod shared;
mod stop;

pub use log::{LogEntry, Logger};
pub use origin::Origin;
pub use server::Server;
pub use settings::{SettingNames, Settings};
pub use stop::Stopper;
