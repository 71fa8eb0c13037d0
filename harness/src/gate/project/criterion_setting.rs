//! `criterion` in `gate.toml`, in each of its forms.

use std::fmt;

use serde::Deserialize;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Deserializer, Error, MapAccess, SeqAccess, Visitor};

use super::command_line::CommandLine;

/// The arguments for `cargo bench`, or `None` for `false`.
pub struct CriterionSetting(pub Option<Vec<String>>);

impl<'de> Deserialize<'de> for CriterionSetting {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(AnyForm).map(Self)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    #[serde(alias = "packages")]
    package: Option<CommandLine>,
    #[serde(alias = "benches")]
    bench: Option<CommandLine>,
    features: Option<CommandLine>,
    args: Option<CommandLine>,
}

struct AnyForm;

fn words<E: Error>(line: Option<CommandLine>) -> Result<Vec<String>, E> {
    line.map_or(Some(Vec::new()), CommandLine::into_words).ok_or(E::custom("a quote is not closed"))
}

impl<'de> Visitor<'de> for AnyForm {
    type Value = Option<Vec<String>>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"true, arguments for cargo such as "--features simd", or a table"#)
    }

    fn visit_bool<E: Error>(self, is_on: bool) -> Result<Self::Value, E> {
        Ok(is_on.then(Vec::new))
    }

    fn visit_str<E: Error>(self, line: &str) -> Result<Self::Value, E> {
        words(Some(CommandLine::Line(line.into()))).map(Some)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(list)).map(Some)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        let Table { package, bench, features, args } =
            Table::deserialize(MapAccessDeserializer::new(map))?;
        let mut all = Vec::new();
        for (flag, values) in [("package", package), ("bench", bench), ("features", features)] {
            all.extend(words(values)?.iter().map(|value| format!("--{flag}={value}")));
        }
        all.extend(words(args)?);
        Ok(Some(all))
    }
}
