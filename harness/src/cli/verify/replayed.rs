//! `verify` for a model that the engine lacks, with PyTorch as the reference.

use anyhow::{Context, Result, bail, ensure};
use tokscope_engine::{ChatTemplate, Tokenizer};
use tokscope_trace::Sequence;
use tokscope_trace::dump::Dump;
use tokscope_trace::foreign::Known;
use tokscope_verify::logprobs::LogitSource;
use tokscope_verify::reference::Reference;
use tokscope_verify::replayed::verify_by_replay;
use tokscope_verify::{Report, matching};

use super::server::Expected;
use super::{Arguments, logprobs};
use crate::api::Api;
use crate::cli::other_engine::Against;
use crate::pytorch::{Checkpoint, PyTorch};
use crate::verdict::with_flags;

impl Arguments {
    pub(super) fn by_replay(
        &self,
        model: &Checkpoint,
        api: Option<Api>,
        dump: Option<&Dump>,
    ) -> Result<Report> {
        let name = &model.name();
        let engine = &self.compute;
        ensure!(
            self.remote_board().is_none()
                && self.base.is_none()
                && engine.kv_type.is_none()
                && !engine.place.wants_gpu()
                && engine.arithmetic.kernels.is_none(),
            "{name} is replayed in PyTorch, but --board, --base, --device, --kernels and --kv-type are for tokscope's engine; leave them out"
        );
        self.parallel.refuse_with(true, "a model that PyTorch replays")?;
        let tokenizer =
            || self.tokenizer.or_else(|| Ok(Tokenizer::open(model.folder.join("tokenizer.json"))?));
        let start = |sequence: &Sequence| PyTorch::start(model, engine.threads, sequence);
        if let Some(api) = api {
            let expected = Expected {
                name,
                title: name,
                tokenizer: &tokenizer()?,
                source: &mut start(&Sequence::new(vec![0]))?,
                template: ChatTemplate::open(&model.folder).map_err(Into::into),
            };
            return self.server.check(api, expected, self.prompt.as_deref(), self.other.precision);
        }
        let Some(dump) = dump else {
            bail!(
                "--pytorch and --trust-remote-code judge another engine; give its dump with --reference, or its server with --url"
            );
        };

        let given = match &self.prompt {
            Some(text) => Some(tokenizer()?.encode(text).context("-p")?),
            None => Some(self.tokens.clone()).filter(|tokens| !tokens.is_empty()),
        };
        let with_inputs = dump.with_inputs_of(&self.other.map()?);
        let inputs = matching::sequence_of(&with_inputs, || Ok(given.clone()))?;
        let mut pytorch = start(&inputs.sequence)?;
        if let Some(outputs) =
            logprobs::outputs_in(dump, pytorch.vocab_size(), &self.other, || Ok(given.clone()))?
        {
            return logprobs::check_outputs(&mut pytorch, name, outputs, given.as_deref());
        }
        let hooks = pytorch
            .steps()
            .iter()
            .map(|step| step.name.clone())
            .collect::<std::collections::BTreeSet<_>>();
        let known =
            || Ok(Known { hooks: hooks.clone(), tokens: given.clone(), ..Known::default() });
        let against = Against { reference: &mut pytorch, known: &known, has_our_hooks: false };
        let outputs = self.other.outputs_beside_hooks(dump)?;
        let (mut report, sequence) =
            self.other.judge(&outputs.hooks(), against, |pytorch, trace| {
                let continued = given.as_deref().filter(|prompt| trace.sequence.continues(prompt));
                let expected = given.as_deref().filter(|_| continued.is_none());
                let mut report = verify_by_replay(pytorch, trace, expected)?;
                if let Some(prompt) = continued {
                    logprobs::check_continuation(pytorch, trace, prompt, &mut report)?;
                }
                Ok(report.with_tokens(trace.tokens(), tokenizer().ok().as_ref()))
            })?;
        outputs.judge(&mut pytorch, &sequence, &mut report)?;
        Ok(with_flags(report).with_title(&format!("{} against {name} in PyTorch", dump.name)))
    }
}
