//! The tokenizer, the chat template and the end tokens against the base's.
//!
//! No activation shows these, yet a file that has them wrong chats badly or never stops. A
//! difference that an ordinary text or chat would meet is a failure, and any other is a note.

use itertools::Itertools;
use tokscope_engine::internal::{TokenizerSupport, vocabulary_difference};
use tokscope_engine::{ChatTemplate, GenerateOptions, Message, Model, Tokenizer};

use crate::verdict::{Failure, Report};
use crate::verifier::probes;

const ANSWER: &str = "Hello. How can I help?";
const CHATS: [&[(&str, &str)]; 3] = [
    &[("user", "Hi there")],
    &[("user", "Hi there"), ("assistant", ANSWER), ("user", "What is 2 + 2?")],
    &[("system", "Answer briefly."), ("user", "Hi there")],
];
/// It has space around its texts, and is written as for training: with no opening for an answer.
const RARE_CHAT: &[(&str, &str)] = &[("user", " Hi there\n"), ("assistant", "\nHello. ")];

/// How one of the two models handles text.
struct Text<'a> {
    model: &'a Model,
    tokenizer: Tokenizer,
    template: ChatTemplate,
}

pub fn compare(model: &Model, base: &Model, report: &mut Report) {
    let support = [model, base].map(TokenizerSupport::of);
    let (ours, theirs) = match [model, base].map(Text::of) {
        [Ok(ours), Ok(theirs)] => (ours, theirs),
        _ if support == [TokenizerSupport::Absent; 2] => return,
        [Err(error), Ok(_)] if support[0] == TokenizerSupport::Implemented => {
            let cause = format!("the conversion is wrong: {error}");
            return report.blame(Failure::evident("tokenizer", 1.0, 0.0, cause));
        }
        [Err(error), _] | [_, Err(error)] => {
            return report.leave_unchecked([format!(
                "the tokenizer and the chat template were not compared with the base's: {error}"
            )]);
        }
    };
    let pair = Pair { ours, theirs };
    // Tokens that are already blamed have shown the same difference.
    let in_text = pair.text_is_cut_differently().filter(|_| report.passed());
    let in_template = pair.template_differs();
    let in_chat = || pair.chat_is_cut_differently().filter(|_| in_template.is_none());
    let in_tokenizer = pair.vocabulary_differs().or(in_text).or_else(in_chat);
    if in_tokenizer.is_none() {
        report.notes.extend(pair.marker_differs());
    }
    if in_template.is_none() {
        report.notes.extend(pair.rare_chat_differs());
    }
    let (in_ends, harmless_ends) = pair.ends_differ();
    report.notes.extend(harmless_ends);
    if pair.theirs.template.is_built_in() && !pair.ours.template.is_built_in() {
        report.notes.push("the model has a chat template, and the base has none".into());
    }
    for (part, difference) in
        [("tokenizer", in_tokenizer), ("chat_template", in_template), ("end_tokens", in_ends)]
    {
        if let Some(difference) = difference {
            let cause = format!("the conversion is wrong: {difference}");
            report.blame(Failure::evident(part, 1.0, 0.0, cause));
        }
    }
}

impl<'a> Text<'a> {
    fn of(model: &'a Model) -> tokscope_engine::Result<Self> {
        Ok(Self { model, tokenizer: model.tokenizer()?, template: model.chat_template()? })
    }

    fn spelling(&self, id: u32) -> String {
        String::from_utf8_lossy(&self.tokenizer.bytes_of(id)).into()
    }

    fn named(&self, id: u32) -> String {
        format!("{:?} ({id})", self.spelling(id))
    }

    /// The tokenizer's own end token, if the template is the model's own.
    fn declared_end(&self) -> Option<u32> {
        let mut options = GenerateOptions::default();
        self.template.add_stops(&self.tokenizer, &mut options);
        options.end_tokens.first().copied()
    }

    fn ends(&self) -> Vec<u32> {
        self.model.stop_tokens().iter().copied().chain(self.declared_end()).unique().collect()
    }

    /// The first end token that the template writes after an answer.
    fn end_of_turn(&self) -> Option<u32> {
        let chat = self.template.render(&messages(CHATS[1])).ok()?;
        let (after, ends) =
            (self.tokenizer.encode_plain(chat.split_once(ANSWER)?.1).ok()?, self.ends());
        after.into_iter().find(|id| ends.contains(id))
    }

    /// A few tokens from `index` on.
    fn excerpt(&self, tokens: &[u32], index: usize) -> String {
        let shown: Vec<_> =
            tokens.iter().skip(index).take(4).map(|&id| self.spelling(id)).collect();
        format!("{shown:?}")
    }
}

fn messages(chat: &[(&str, &str)]) -> Vec<Message> {
    chat.iter().map(|&(role, content)| Message::new(role, content)).collect()
}

struct Pair<'a> {
    ours: Text<'a>,
    theirs: Text<'a>,
}

impl Pair<'_> {
    fn both<T>(&self, read: impl Fn(&Text<'_>) -> T) -> [T; 2] {
        [read(&self.ours), read(&self.theirs)]
    }

    fn shared_ids(&self) -> std::ops::Range<u32> {
        let [ours, theirs] = self.both(|side| side.model.config().vocab_size);
        0..ours.min(theirs) as u32
    }

    fn vocabulary_differs(&self) -> Option<String> {
        let shared = self.shared_ids().len();
        let tokenizers = [&self.ours.tokenizer, &self.theirs.tokenizer];
        Some(format!(
            "the vocabularies differ: {}",
            vocabulary_difference(tokenizers, [shared; 2])?
        ))
    }

    /// Where two lists of tokens part, as each side spells them.
    fn parting(&self, [ours, theirs]: [Vec<u32>; 2]) -> Option<String> {
        let index = (0..ours.len().max(theirs.len())).find(|&at| ours.get(at) != theirs.get(at))?;
        Some(format!(
            "from index {index} on, the model's tokenizer gives {} ({} tokens in all) and the base's {} ({} in all)",
            self.ours.excerpt(&ours, index),
            ours.len(),
            self.theirs.excerpt(&theirs, index),
            theirs.len()
        ))
    }

    fn text_is_cut_differently(&self) -> Option<String> {
        let tokens = self.both(|side| side.tokenizer.encode(probes::TEXT).unwrap_or_default());
        Some(format!("a text gets other tokens: {}", self.parting(tokens)?))
    }

    fn chat_is_cut_differently(&self) -> Option<String> {
        CHATS.iter().filter(|_| !self.theirs.template.is_built_in()).find_map(|chat| {
            let encode = |side: &Text<'_>| side.template.encode(&messages(chat), &side.tokenizer);
            let [ours, theirs] = self.both(encode);
            Some(format!("a chat gets other tokens: {}", self.parting([ours.ok()?, theirs.ok()?])?))
        })
    }

    /// A token such as `<tool_call>` that the base reads whole, and the model does not.
    fn marker_differs(&self) -> Option<String> {
        let markers = self.shared_ids().map(|id| (id, self.theirs.spelling(id)));
        let mut broken = markers.filter(|(_, text)| is_marker(text)).filter(|(id, text)| {
            let reads_it =
                |side: &Text<'_>| side.tokenizer.encode_plain(text).is_ok_and(|it| it.contains(id));
            self.both(reads_it) == [false, true]
        });
        let (first, _) = broken.next()?;
        Some(format!(
            "the model's tokenizer does not read {} of the base's special tokens from their names, such as {}; an ordinary chat does not use them",
            broken.count() + 1,
            self.theirs.named(first)
        ))
    }

    fn template_differs(&self) -> Option<String> {
        match self.both(|side| side.template.is_built_in()) {
            [_, true] => return None,
            [true, false] => {
                return Some("the base has a chat template, and the model has none".into());
            }
            [false, false] => {}
        }
        CHATS.iter().find_map(|chat| {
            rendering_differs(self.both(|side| side.template.render(&messages(chat))))
        })
    }

    fn rare_chat_differs(&self) -> Option<String> {
        let difference = rendering_differs(self.both(|side| {
            let mut template = side.template.clone();
            template.set("add_generation_prompt", false.into());
            template.render(&messages(RARE_CHAT))
        }));
        difference.filter(|_| !self.theirs.template.is_built_in()).map(|it| {
            format!(
                "for a finished chat with space around its messages, {it}; ordinary chats are alike"
            )
        })
    }

    /// A difference that makes generation run on or stop short, and one that does not.
    fn ends_differ(&self) -> (Option<String>, Option<String>) {
        let [ours, theirs] = self.both(|side| side.ends());
        let listed = |side: &Text<'_>, ids: &[u32]| match ids {
            [] => "no token".to_owned(),
            _ => ids.iter().map(|&id| side.named(id)).collect::<Vec<_>>().join(", "),
        };
        let described = format!(
            "the model's end tokens are {}, and the base's are {}",
            listed(&self.ours, &ours),
            listed(&self.theirs, &theirs)
        );
        let needed = self.theirs.end_of_turn().or(self.theirs.declared_end());
        let runs_on = match needed {
            Some(id) => !ours.contains(&id),
            None => !theirs.is_empty() && !theirs.iter().any(|id| ours.contains(id)),
        };
        let is_word = |id: &u32| !theirs.contains(id) && !is_marker(&self.theirs.spelling(*id));
        let [our_end, their_end] = self.both(|side| side.declared_end());
        if runs_on {
            (Some(format!("generation would not stop, since {described}")), None)
        } else if ours.iter().any(is_word) {
            (Some(format!("generation would stop at ordinary text, since {described}")), None)
        } else if let Some(id) = our_end.filter(|id| their_end.is_some() && !theirs.contains(id))
            // Converters mend a base that leaves out the end of its own turns.
            && Some(id) != self.ours.end_of_turn()
        {
            let (found, expected) = (self.ours.named(id), listed(&self.theirs, &theirs));
            (
                Some(format!(
                    "the model declares {found} as its end token, and the base ends only at {expected}"
                )),
                None,
            )
        } else if theirs.iter().any(|id| !ours.contains(id)) {
            (None, Some(format!("{described}; an answer still ends as it should")))
        } else if let (Some(our_end), Some(their_end)) = (our_end, their_end)
            && our_end != their_end
        {
            let [ours, theirs] = [self.ours.named(our_end), self.theirs.named(their_end)];
            (
                None,
                Some(format!(
                    "the model declares {ours} as its end token, and the base {theirs}; tokscope stops at both, and another engine may not"
                )),
            )
        } else {
            (None, None)
        }
    }
}

fn rendering_differs(renderings: [tokscope_engine::Result<String>; 2]) -> Option<String> {
    match renderings {
        // What the base refuses, such as a system message, has no right answer.
        [_, Err(_)] => None,
        [Err(error), Ok(_)] => {
            // The advice at the end is for the commands that take another template.
            let error = error.to_string();
            let problem = error.rsplit_once("; ").filter(|(_, fix)| fix.contains("template"));
            let problem = problem.map_or(error.as_str(), |(problem, _)| problem);
            Some(format!("the chat template fails where the base's does not: {problem}"))
        }
        [Ok(ours), Ok(theirs)] => (ours != theirs).then(|| {
            let same = ours.chars().zip(theirs.chars()).take_while(|(a, b)| a == b).count();
            let [ours, theirs] = [ours, theirs].map(|text| {
                text.chars().skip(same.saturating_sub(12)).take(60).collect::<String>()
            });
            format!("the chat template writes {ours:?} where the base's writes {theirs:?}")
        }),
    }
}

/// Whether a token is spelt like a special one.
fn is_marker(text: &str) -> bool {
    let is_between = |open, close| text.starts_with(open) && text.ends_with(close);
    text.len() > 2 && (is_between('<', '>') || is_between('[', ']'))
}
