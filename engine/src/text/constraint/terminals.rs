//! Measures a Lark grammar's terminals. llguidance writes each out in full, without any limit, so
//! forty that each repeat the one before would take all memory.

use std::collections::HashMap;

const LONGEST_TERMINAL: usize = 1 << 20;
const DEEPEST_CHAIN: usize = 200;

type Definitions<'a> = HashMap<&'a str, Vec<&'a str>>;

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_-".contains(character)
}

pub(super) fn check(source: &str) -> Result<(), String> {
    let mut definitions = Definitions::new();
    let mut current = "";
    for line in source.lines().map(str::trim_start) {
        let (name, rest) = line.split_at(line.find(|it| !is_in_name(it)).unwrap_or(line.len()));
        if !name.is_empty() && rest.trim_start().starts_with([':', '.', '[']) {
            current = name;
        }
        if !current.contains(|it: char| it.is_ascii_lowercase()) {
            definitions.entry(current).or_default().push(if current == name { rest } else { line });
        }
    }
    let mut lengths = HashMap::new();
    definitions.keys().try_for_each(|name| length(name, &definitions, &mut lengths, 0).map(drop))
}

/// It may be too high, since a word in a string counts as a name.
fn length<'a>(
    name: &'a str,
    definitions: &Definitions<'a>,
    lengths: &mut HashMap<&'a str, usize>,
    depth: usize,
) -> Result<usize, String> {
    let Some(lines) = definitions.get(name).filter(|_| !name.is_empty()) else { return Ok(0) };
    if let Some(&known) = lengths.get(name) {
        return Ok(known);
    }
    // llguidance refuses a circle itself.
    lengths.insert(name, 0);
    let mut total = 0;
    for word in lines.iter().flat_map(|line| line.split(|it| !is_in_name(it))) {
        if total > LONGEST_TERMINAL || depth > DEEPEST_CHAIN {
            return Err(format!(
                "the terminal `{name:.80}` is over {LONGEST_TERMINAL} bytes or {DEEPEST_CHAIN} levels once it is written out; use rules"
            ));
        }
        total += 1 + word.len() + length(word, definitions, lengths, depth + 1)?;
    }
    lengths.insert(name, total);
    Ok(total)
}
