//! Stands in for the connection in a build without the `hub` feature, which never has one.

use std::convert::Infallible;
use std::marker::PhantomData;
use std::path::PathBuf;

use anyhow::{Result, bail};

use super::store::Store;
use crate::repository::Repository;

pub struct Remote<'a>(Infallible, PhantomData<&'a Store>);

impl<'a> Remote<'a> {
    pub fn connect(_: &'a Store, _: &Repository) -> Result<Self> {
        bail!("this build cannot download; copy the model here, or build with the `hub` feature")
    }

    pub fn names(&self) -> Vec<String> {
        match self.0 {}
    }

    pub fn fetch(&self, _: &str) -> Result<PathBuf> {
        match self.0 {}
    }

    pub fn fetch_weights(&self, _: &[String]) -> Result<Vec<PathBuf>> {
        match self.0 {}
    }

    pub fn finish(&self) -> Result<()> {
        match self.0 {}
    }
}
