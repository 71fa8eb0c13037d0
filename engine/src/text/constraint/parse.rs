//! A constraint, as far as one sequence has come in it.

use llguidance::Matcher;
use llguidance::toktrie::TokTrie;
use tokscope_base::{Error, Result};

use super::compiler::{Constraint, explained};
use super::json_scanner::JsonScanner;

pub(crate) struct Parse {
    pub matcher: Matcher,
    json: Option<JsonScanner>,
    has_key_patterns: bool,
}

pub(crate) enum Verdict {
    Allowed,
    /// The grammar allows it, but [`JsonScanner`] does not.
    LastResort,
    Forbidden,
}

pub(crate) fn failed(cause: impl std::fmt::Display) -> Error {
    Error::Constraint(format!("it failed during generation: {}", explained(cause)))
}

impl Parse {
    pub fn new(constraint: &Constraint) -> Self {
        Self {
            matcher: constraint.matcher(),
            json: constraint.is_json.then(JsonScanner::default),
            has_key_patterns: constraint.has_key_patterns,
        }
    }

    pub fn consume(&mut self, tokens: &[u32], trie: &TokTrie) -> Result<()> {
        if let Some(json) = &mut self.json {
            scan(json, tokens, trie);
        }
        if tokens.is_empty() { Ok(()) } else { self.matcher.consume_tokens(tokens).map_err(failed) }
    }

    /// Whether these tokens may come next.
    pub fn judge(&mut self, mut tokens: Vec<u32>, trie: &TokTrie) -> Result<Verdict> {
        if !self.allows(&tokens)? {
            return Ok(Verdict::Forbidden);
        }
        let Some(mut json) = self.json.clone() else { return Ok(Verdict::Allowed) };
        let is_sound = scan(&mut json, &tokens, trie)
            && (!self.has_key_patterns || self.has_new_key(&json, &mut tokens, trie)?);
        Ok(if is_sound { Verdict::Allowed } else { Verdict::LastResort })
    }

    fn allows(&mut self, tokens: &[u32]) -> Result<bool> {
        Ok(self.matcher.validate_tokens(tokens).map_err(failed)? == tokens.len())
    }

    /// Whether a key that `tokens` have promised or begun can still differ from the earlier ones.
    fn has_new_key(
        &mut self,
        json: &JsonScanner,
        tokens: &mut Vec<u32>,
        trie: &TokTrie,
    ) -> Result<bool> {
        let Some(bytes) = json.undecided_key() else { return Ok(true) };
        for (byte, token) in bytes.filter_map(|byte| Some((byte, trie.token_id(&[byte])?))) {
            tokens.push(token);
            if self.allows(tokens)? {
                let mut json = json.clone();
                if json.push(byte) && self.has_new_key(&json, tokens, trie)? {
                    return Ok(true);
                }
            }
            tokens.pop();
        }
        Ok(false)
    }
}

/// Whether `json` finds no fault with these tokens.
fn scan(json: &mut JsonScanner, tokens: &[u32], trie: &TokTrie) -> bool {
    let texts = tokens.iter().filter(|&&token| !trie.is_special_token(token));
    let faults = texts.flat_map(|&token| trie.token(token)).filter(|&&byte| !json.push(byte));
    faults.count() == 0
}
