//! `verify --board`.

use std::path::Path;

use anyhow::{Result, ensure};
use tokscope_trace::Trace;
use tokscope_trace::dump::Dump;

use super::Arguments;
use crate::board::Link;
use crate::board::files::Parcel;
use crate::board::machine::Machine;
use crate::cli::Outcome;
use crate::models::Located;
use crate::worker::verification::Verification;
use crate::{compute, console};

pub fn check_format(dump: &Dump) -> Result<()> {
    ensure!(
        dump.is_trace(),
        "{}: --board takes only a trace file in tokscope's own format, not a folder of .npy files, an .npz file or another engine's dump; leave --board out",
        dump.name
    );
    Ok(())
}

impl Arguments {
    /// Only a base that the user named is copied there: it is several times the model's size.
    pub(super) fn run_on(
        &self,
        link: &Link<'_>,
        machine: &Machine,
        model: &Located,
        base: Option<&Located>,
        reference: &Path,
    ) -> Result<Outcome> {
        let trace = Trace::open(reference)?;
        let trace = self.other.precision.into_iter().fold(trace, Trace::with_precision);
        let deliver =
            |parcel: Parcel, title: &str| link.deliver(&parcel, title).map(|()| parcel.entry);
        let deliver_model =
            |located: &Located| deliver(Parcel::of_model(located)?, &located.title());
        let source = if self.reference.is_some() { &trace.name } else { "PyTorch" };
        let place =
            format!("{}{}", machine.description, if machine.emulated { ", emulated" } else { "" });
        let verification = Verification {
            title: format!("{} against {source}, on {}", model.title(), console::printable(&place)),
            precision: trace.precision()?.to_string(),
            expected_tokens: self.expected_tokens(model, &trace)?,
            model: deliver_model(model)?,
            base: base.map(deliver_model).transpose()?,
            reference: deliver(Parcel::of_trace(reference)?, "the reference")?,
            threads: self.compute.threads,
            kernels: self.compute.arithmetic.kernels.clone(),
            exact: self.compute.arithmetic.exact,
            kv_type: compute::kv_type(self.compute.kv_type, self.compute.arithmetic.exact)?,
            device: self.compute.place.device.unwrap_or_default(),
            gpu_memory: self.compute.place.gpu_bytes(),
            pages: self.output.wants_pages(),
        };
        self.output.deliver_rendered(&link.ask(&verification)?)
    }
}
