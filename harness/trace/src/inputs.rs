//! Finds a dump's token ids and positions, under the names that engines give them.

use anyhow::{Result, anyhow};

use crate::dump::Dump;
use crate::format::INPUTS;
use crate::names::NameMap;

const TOKENS: [&str; 5] = ["tokens", "input_ids", "inp_tokens", "token_ids", "ids"];
const POSITIONS: [&str; 3] = ["positions", "position_ids", "inp_pos"];

impl Dump {
    /// The name of the array that holds the token ids.
    pub fn tokens_name(&self) -> Option<&'static str> {
        self.first_input(&TOKENS)
    }

    /// The name of the array that holds their positions.
    pub fn positions_name(&self) -> Option<&'static str> {
        self.first_input(&POSITIONS)
    }

    /// Our name and the dump's, for each input that it has.
    pub fn inputs(&self) -> impl Iterator<Item = (&'static str, &'static str)> + use<> {
        let found = INPUTS.into_iter().zip([self.tokens_name(), self.positions_name()]);
        found.filter_map(|(ours, theirs)| Some((ours, theirs?)))
    }

    /// Under any name but ours, floats are something else.
    fn first_input(&self, names: &[&'static str]) -> Option<&'static str> {
        let fits = |name: &&str| INPUTS.contains(name) || self.precision(name).is_none();
        names.iter().copied().filter(|name| self.arrays.contains_key(*name)).find(fits)
    }

    /// The values of one of its [inputs](Self::inputs).
    pub fn ids(&self, name: &str) -> Result<Vec<u32>> {
        let problem = || anyhow!("{}", self.problem(name).unwrap_or("an array is missing"));
        let ids = self.array(name).ok_or_else(problem)?.integers();
        ids.map_err(|problem| anyhow!("{}: {problem}", self.name))
    }

    /// The same dump, with the arrays that a map takes for the inputs under our names too.
    pub fn with_inputs_of(&self, names: &NameMap) -> Self {
        let mut dump = self.clone();
        for input in INPUTS {
            let ranked = self.arrays.iter().filter_map(|(name, array)| {
                let (rank, ..) = names.translate(name).into_iter().find(|it| it.1 == input)?;
                Some((rank, array))
            });
            if let Some((_, array)) = ranked.min_by_key(|(rank, _)| *rank) {
                dump.arrays.insert(input.into(), array.clone());
            }
        }
        dump
    }
}
