//! The values of one array at chosen tokens and channels.

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde::{Serialize, Serializer};
use tokscope_verify::verdict::text::Cells;
use tokscope_verify::verdict::view::Token;

use super::Arguments;
use super::array::Array;
use super::indices::Indices;
use crate::digits::significant;

const CHANNELS_IN_A_LINE: usize = 8;
const MOST_VALUES: usize = 1 << 20;

#[derive(Serialize)]
pub struct Values {
    tokens: Vec<usize>,
    channels: Vec<usize>,
    rows: Vec<Vec<Value>>,
    #[serde(skip)]
    row_noun: &'static str,
}

struct Value(f32);

/// JSON has no number for NaN or infinity.
impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.0.is_finite() {
            self.0.serialize(serializer)
        } else {
            serializer.collect_str(&self.0)
        }
    }
}

impl Values {
    /// `None` if the array has none of the chosen tokens, or none of the channels. `taken` counts
    /// the values of all arrays.
    pub fn choose(array: &Array, arguments: &Arguments, taken: &mut usize) -> Result<Option<Self>> {
        let tokens =
            arguments.token.clone().unwrap_or(Indices::first(array.rows)).below(array.rows);
        let channels = arguments.channel.clone().unwrap_or(Indices::first(CHANNELS_IN_A_LINE));
        let channels = channels.below(array.width());
        *taken += tokens.len() * channels.len();
        ensure!(
            *taken <= MOST_VALUES,
            "over {MOST_VALUES} values were chosen; narrow them with --hooks, --token and --channel"
        );
        let row = |&token: &usize| {
            channels.iter().map(|&channel| Value(array.at(token, channel))).collect()
        };
        let rows = tokens.iter().map(row).collect();
        let values = Self { tokens, channels, rows, row_noun: array.row_noun() };
        Ok(Some(values).filter(|it| !it.tokens.is_empty() && !it.channels.is_empty()))
    }

    pub fn to_terminal(&self, tokens: &[Token]) -> String {
        let table = |(block, channels): (usize, &[usize])| {
            let names = channels.iter().map(|channel| format!("ch. {channel}"));
            let header =
                Vec::from_iter([self.row_noun.into(), "text".into()].into_iter().chain(names));
            let rows = self.tokens.iter().zip(&self.rows).map(|(&index, row)| {
                let token = tokens.get(index).filter(|_| self.row_noun == "token");
                let text = token.and_then(|it| it.text.as_ref()).map(|text| format!("\"{text}\""));
                let cells = row[block * CHANNELS_IN_A_LINE..][..channels.len()].iter();
                let cells = cells.map(|value| significant(value.0.into(), 6));
                Vec::from_iter(
                    [index.to_string(), text.unwrap_or_default()].into_iter().chain(cells),
                )
            });
            Cells::new(&header, &rows.collect::<Vec<_>>()).aligned()
        };
        self.channels.chunks(CHANNELS_IN_A_LINE).enumerate().map(table).join("\n\n")
    }
}
