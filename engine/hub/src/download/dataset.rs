//! A data set's files, which are streamed and never stored.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use ureq::BodyReader;

use super::client::{Client, escaped, escaped_path, header};
use super::store::Store;
use crate::files::size;
use crate::repository::Repository;

/// Tries in a row that may bring nothing.
const TRIES: usize = 3;

/// One commit of a data set.
pub struct Dataset {
    /// In the order of their names.
    pub files: Vec<DatasetFile>,
    /// The YAML at the top of its README, or null.
    pub card: Value,
}

/// A file in a data set.
#[derive(Clone)]
pub struct DatasetFile {
    /// Its path in the repository.
    pub name: String,
    /// In bytes.
    pub size: u64,
    client: Arc<Client>,
    url_path: String,
}

#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Entry>,
    #[serde(default, rename = "cardData")]
    card: Value,
}

#[derive(Deserialize)]
struct Entry {
    rfilename: String,
    size: u64,
}

impl Dataset {
    pub(crate) fn list(store: &Store, id: &str) -> Result<Self> {
        let id = Repository::parse(id).context("expected a data set as owner/name[@revision]")?;
        if let Some(setting) = store.offline_reason() {
            bail!(
                "no such file or folder, and {setting} forbids streaming a data set from the hub"
            );
        }
        let client = Arc::new(Client::for_datasets(store.events.clone()));
        let Listing { sha, mut siblings, card } = client.listing("datasets", &id, |_| true)?;
        siblings.sort_by(|a, b| a.rfilename.cmp(&b.rfilename));
        // By commit, so that all ranges come from the same version of a file.
        let root = format!("datasets/{}/{}/resolve/{}", id.owner, id.name, escaped(&sha));
        let file = |Entry { rfilename: name, size }| {
            let url_path = format!("{root}/{}", escaped_path(&name));
            DatasetFile { name, size, client: Arc::clone(&client), url_path }
        };
        Ok(Self { files: siblings.into_iter().map(file).collect(), card })
    }
}

impl DatasetFile {
    /// It makes its request at the first read, and resumes a connection that breaks. Dropping it
    /// ends the download.
    pub fn reader(&self, range: Range<u64>) -> impl Read + use<> {
        Stream { file: self.clone(), left: range, body: None }
    }
}

struct Stream {
    file: DatasetFile,
    left: Range<u64>,
    body: Option<BodyReader<'static>>,
}

impl Stream {
    /// The inner error is the connection's, and worth another try.
    fn connect(&self) -> Result<Result<BodyReader<'static>>> {
        let (DatasetFile { client, url_path, size, .. }, Range { start, end }) =
            (&self.file, &self.left);
        let response = client.send(|| match client.get(url_path) {
            request if self.left == (0..*size) => request,
            request => request.header("Range", format!("bytes={start}-{}", end - 1)),
        });
        let response = match response {
            Err(cause) if cause.is::<ureq::Error>() => return Ok(Err(cause)),
            answered => answered?,
        };
        let range = header(&response, "content-range").unwrap_or("bytes 0-");
        ensure!(
            range.starts_with(&format!("bytes {start}-")),
            "the server does not send parts of a file; download the data set, and name its folder"
        );
        Ok(Ok(response.into_body().into_reader()))
    }

    fn receive(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let mut last_cause = anyhow!("the server sent no more");
        for _ in 0..=TRIES {
            let body = match self.body.take() {
                Some(body) => Ok(body),
                None => self.connect()?,
            };
            match body.and_then(|mut body| Ok((body.read(buffer)?, body))) {
                Ok((0, _)) => {}
                Ok((count, body)) => {
                    self.left.start += count as u64;
                    self.body = Some(body);
                    return Ok(count);
                }
                Err(cause) => last_cause = cause,
            }
        }
        let done = size(self.left.start as usize);
        bail!("the download stopped at {done} ({last_cause:#}); try again")
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = (buffer.len() as u64).min(self.left.end - self.left.start) as usize;
        if wanted == 0 {
            return Ok(0);
        }
        self.receive(&mut buffer[..wanted]).map_err(|cause| io::Error::other(format!("{cause:#}")))
    }
}
