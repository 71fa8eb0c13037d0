//! The origins of web pages, as browsers write them in the `Origin` header.

use std::net::{Ipv4Addr, Ipv6Addr};

use axum::http::HeaderValue;

/// A web page's origin, such as `http://localhost:3000`, or `*` for all. Parse it from text.
#[derive(Clone, Debug)]
pub struct Origin(pub(crate) HeaderValue);

impl std::str::FromStr for Origin {
    type Err = &'static str;

    /// Keeps the spelling that a browser would send.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim_end_matches('/').to_ascii_lowercase();
        let origin = match text.split_once("://") {
            None => Some(&*text).filter(|text| *text == "*"),
            Some((_, host)) if host.contains(['/', '*']) => None,
            Some(("http", _)) => text.strip_suffix(":80").or(Some(&text)),
            Some(("https", _)) => text.strip_suffix(":443").or(Some(&text)),
            Some(_) => Some(&*text),
        };
        let value = origin.and_then(|origin| HeaderValue::from_str(origin).ok());
        value.map(Self).ok_or("expected an origin such as http://localhost:3000, or *")
    }
}

impl Origin {
    pub(crate) fn is_any(&self) -> bool {
        self.0 == "*"
    }

    pub(crate) fn allows(&self, header: &HeaderValue) -> bool {
        self.is_any() || self.0.as_bytes().eq_ignore_ascii_case(header.as_bytes())
    }
}

/// Whether the page came from the browser's own machine. `null` did not: any site can send that.
pub fn is_loopback(origin: &HeaderValue) -> bool {
    let Some((_, authority)) = origin.to_str().ok().and_then(|text| text.split_once("://")) else {
        return false;
    };
    let host = match authority.rsplit_once(':') {
        Some((host, port)) if port.parse::<u16>().is_ok() => host,
        _ => authority,
    };
    if let Some(address) = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        return address.parse::<Ipv6Addr>().is_ok_and(|it| it.to_canonical().is_loopback());
    }
    let is_name = host.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    // Every name under `localhost` is reserved for loopback.
    let top = host.rsplit('.').next().unwrap_or(host);
    host.parse::<Ipv4Addr>().is_ok_and(|it| it.is_loopback())
        || (is_name && top.eq_ignore_ascii_case("localhost"))
}
