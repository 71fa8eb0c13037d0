//! A tokenizer as llguidance needs it: every token's bytes, in a trie.

use llguidance::toktrie::{TokRxInfo, TokTrie, TokenizerEnv};

use crate::text::markers::Markers;
use crate::text::tokenizer::Tokenizer;

pub(crate) struct Vocabulary {
    tokenizer: Tokenizer,
    trie: TokTrie,
}

impl Vocabulary {
    /// End tokens differ between requests, so the trie has a stand-in for them after the last token.
    pub fn new(tokenizer: &Tokenizer, markers: &Markers) -> Self {
        let special = |name: &[u8]| [&[TokTrie::SPECIAL_TOKEN_MARKER], name].concat();
        let word = |token| match markers.of(token) {
            Some(marked) => special(&marked[1..marked.len() - 1]),
            None => tokenizer.text_bytes_of(token),
        };
        let end = tokenizer.id_limit();
        let words: Vec<_> = (0..end).map(word).chain([special(b"<end of the answer>")]).collect();
        let info = TokRxInfo::new(end + 1, end);
        Self { tokenizer: tokenizer.clone(), trie: TokTrie::from(&info, &words) }
    }
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// The tokenizer's own choice, unless it adds a space, normalizes, or finds a control token.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let usual = str::from_utf8(bytes).ok().and_then(|it| self.tokenizer.encode_plain(it).ok());
        let is_exact =
            |tokens: &Vec<u32>| tokens.iter().flat_map(|&it| self.trie.token(it)).eq(bytes);
        usual.filter(is_exact).unwrap_or_else(|| self.trie.greedy_tokenize(bytes))
    }
}
