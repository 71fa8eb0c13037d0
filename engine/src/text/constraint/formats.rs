//! JSON Schema's string formats.

use serde_json::{Value, json};

/// llguidance's own allow the year 0, 29 February in any year, and a 61st second.
const DATE: &str = concat!(
    "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])-",
    "(?:(?:0[13578]|1[02])-(?:0[1-9]|[12][0-9]|3[01])|(?:0[469]|11)-(?:0[1-9]|[12][0-9]|30)",
    "|02-(?:0[1-9]|1[0-9]|2[0-8]))",
    "|(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)-02-29",
);
const TIME: &str = r"(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:\.[0-9]{1,9})?(?:Z|[+-](?:[01][0-9]|2[0-3]):[0-5][0-9])";
/// Within the limits on lengths, and with a dot in the domain, which most validators want.
const LABEL: &str = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,30}[a-zA-Z0-9])?";
const MAILBOX: &str = r"[a-zA-Z0-9_+-]{1,20}(?:\.[a-zA-Z0-9_+-]{1,20}){0,2}";

/// A schema that allows only strings of this format. `None` if it is not known.
pub(super) fn schema_of(format: &str) -> Option<Value> {
    let matching = |pattern: &str| Some(json!({"pattern": format!("^(?:{pattern})$")}));
    let uuid = |version| {
        let digit = "[0-9a-fA-F]";
        matching(&format!(
            "{digit}{{8}}-{digit}{{4}}-{version}{digit}{{3}}-[89abAB]{digit}{{3}}-{digit}{{12}}"
        ))
    };
    match format {
        "date" => matching(DATE),
        "time" => matching(TIME),
        "date-time" => matching(&format!("(?:{DATE})T{TIME}")),
        "email" | "idn-email" => {
            matching(&format!(r"{MAILBOX}@(?:{LABEL}\.){{1,3}}[a-zA-Z]{{2,12}}"))
        }
        "hostname" | "idn-hostname" => {
            matching(&format!(r"(?:{LABEL}\.){{0,5}}[a-zA-Z](?:{LABEL})?"))
        }
        "uuid" => uuid("[1-8]"),
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid7" => uuid(&format[4..]),
        "url" | "uri-reference" | "iri" | "iri-reference" => schema_of("uri"),
        "ipvanyaddress" => Some(json!({"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]})),
        "duration" | "ipv4" | "ipv6" | "uri" => Some(json!({"format": format})),
        // These only tell a program how to treat the value.
        "password" | "binary" | "path" | "file-path" | "directory-path" => Some(json!(true)),
        "int32" | "int64" | "uint32" | "uint64" | "float" | "double" => Some(json!(true)),
        _ => None,
    }
}

/// zod's pattern for an email address starts by looking ahead for dots that ours never has.
pub(super) fn without_implied_parts(pattern: &str, format: &Value) -> String {
    let rest = pattern.strip_prefix(r"^(?!\.)(?!.*\.\.)").filter(|_| format == "email");
    rest.map_or(pattern.into(), |rest| format!("^{rest}"))
}
